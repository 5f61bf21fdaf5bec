"""Shares the cache's room out among the episodes of all cameras: first to those that save most decoding."""

import logging
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from paceline.data.cache.entries import FeatureCache, entry_size, resize_entry, rows_in
from paceline.data.cache.folder import Cache, NotCached, is_idle
from paceline.data.lerobot.cameras.frames import Frames
from paceline.data.media import pictures
from paceline.formatting import abridge, counted
from paceline.launch.resources import usable_memory

log = logging.getLogger(__name__)


def open_entries(cameras: Sequence[Frames], as_planes: Container[str]) -> None:
    """The first process to come sizes the entries, and those that join it take them so. None is filled yet.

    The cameras in `as_planes` will have their colours converted on the device.
    """
    cache = cameras[0].cache
    cameras = [each for each in cameras if each.entry is None and not each.packing.is_attached]
    reason = "--dataset.cache_gb=0"
    if cache.budget:
        for frames in cameras:
            _ = frames.name  # it takes a look at every file, which ranks mustn't do in turn under the lock
        try:
            with cache.locked():
                reason = _allot(cache, cameras, as_planes)
        except NotCached as refusal:
            reason = str(refusal)
            for frames in cameras:  # a read-only folder may have them
                _join(frames, as_planes, Path.exists)
    for frames in cameras:
        frames.why_uncached = reason
        if cache.budget and frames.entry is None:
            log.warning("%s is decoded as it is needed, because %s.", frames.camera.key, reason)
        if _needs_packing(frames) and not frames.is_cached and not frames.packing.is_attached:
            _pack(frames)


def describe(cameras: Sequence[Frames]) -> str:
    """The banner's words."""
    parts = []
    if whole := [each.entry.size for each in cameras if each.entry and each.is_cached]:
        filling = not all(each.is_filled for each in cameras if each.is_cached)
        parts.append(f"{counted(len(whole), 'camera')} {'being ' * filling}cached ({_megabytes(sum(whole))})")
    for frames in cameras:
        key, entry, why = frames.camera.key, frames.entry, frames.why_uncached
        if entry is None:
            parts.append(f"{key} decoded as needed, because {why}")
        elif not frames.is_cached:
            held = int((_lengths(frames).cumsum() <= entry.rows).sum())
            share = f"{held:,} of {counted(len(frames.order), 'episode')}"
            parts.append(f"{key} cached in {share} ({_megabytes(entry.size)}), because {why}")
    return "; ".join(parts)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _allot(cache: Cache, cameras: list[Frames], as_planes: Container[str]) -> str:
    """Returns why no more is cached."""
    for frames in cameras:
        _join(frames, as_planes, lambda path: path.exists() and not is_idle(path))
    cameras = [each for each in cameras if each.entry is None]
    room, reason = cache.room()
    # Converting colours takes the host as long as reading them, so it keeps RGB while that costs nothing.
    for frames in cameras:
        frames.keeps_planes = frames.camera.key in as_planes
    if _whole_size(cameras) > min(room, usable_memory() / 2):
        for frames in cameras:
            frames.keeps_planes = True
    named = {each.name: each for each in cameras}  # two cameras that show the same frames share an entry
    if _whole_size(cameras) > room:
        # Reading from Parquet at random costs far more than decoding.
        for frames in filter(_needs_packing, named.values()):
            _pack(frames, quietly=True)
        room, reason = cache.room()

    rows = dict(zip(named.values(), _divide(room, list(named.values())), strict=True))
    if size := sum(entry_size(count, frames.row_bytes) for frames, count in rows.items()):
        cache.make_room(size, named)
    for frames, count in rows.items():
        resize_entry(cache.folder / frames.name, count, frames.row_bytes)
    for frames in cameras:
        _open(frames, rows[named[frames.name]])
    return reason


def _whole_size(cameras: list[Frames]) -> int:
    return sum(entry_size(len(each.camera), each.row_bytes) for each in cameras)


def _divide(room: float, cameras: list[Frames]) -> list[int]:
    """How many rows each gets: whole episodes, by the decoding that each byte saves."""
    if not cameras:
        return []
    lengths = np.concatenate([_lengths(each) for each in cameras])
    savings = np.concatenate([each.costs[each.order] / each.row_bytes for each in cameras])
    owners = np.repeat(np.arange(len(cameras)), [len(each.order) for each in cameras])
    sizes = lengths * np.array([entry_size(1, each.row_bytes) for each in cameras])[owners]
    ranked = np.argsort(-savings, kind="stable")
    taken = ranked[sizes[ranked].cumsum() <= room]
    return np.bincount(owners[taken], lengths[taken], len(cameras)).astype(int).tolist()


def _lengths(frames: Frames) -> np.ndarray:
    return np.diff(frames.camera.starts)[frames.order]


def _join(frames: Frames, as_planes: Container[str], is_wanted: Callable[[Path], bool]) -> None:
    """Open an entry as it is, in either form."""
    is_converted = frames.camera.key in as_planes
    for keeps_planes in (is_converted, not is_converted):
        if frames.entry is None:
            frames.keeps_planes = keeps_planes
            with suppress(OSError):
                if is_wanted(path := frames.cache.folder / frames.name):
                    _open(frames, min(rows_in(path, frames.row_bytes), len(frames.camera)))
    frames.keeps_planes |= frames.entry is None


def _open(frames: Frames, rows: int) -> None:
    with suppress(NotCached):
        if rows:
            frames.entry = FeatureCache(frames.cache, frames.name, rows, frames.row_bytes, must_write=False)
            frames.cache.label(frames.name, _label(frames))


def _needs_packing(frames: Frames) -> bool:
    return frames.packing.size > pictures.ROW_GROUP_BYTES


def _pack(frames: Frames, quietly: bool = False) -> None:
    cache, packing = frames.cache, frames.packing
    try:
        cache.check_fits(packing.size)  # first, because an identity takes a look at every file
        packing.attach(cache.open(name := f"{frames.camera.identity()}.images", packing.size))
        cache.label(name, _label(frames))
    except NotCached as reason:
        if not quietly:
            log.warning(
                "%s is read straight from Parquet, which is slow, because %s.", frames.camera.key, reason
            )


def _label(frames: Frames) -> str:
    camera = frames.camera
    roots = dict.fromkeys(clip.episode.source.root.absolute() for clip in camera.clips)
    form = f"{camera.shape[0]}×{camera.shape[1]} {'YUV' if frames.planes else 'RGB'}"
    return f"{camera.key}, {form}, of {abridge(roots, 3)}"
