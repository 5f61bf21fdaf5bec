"""Where a camera's frames come from during training: the cache if they are there, and otherwise the decoder.

What is decoded goes into the cache if that has room for its episode, and so does the rest of its group of
pictures. So the cache fills with no work that an epoch wouldn't do anyway.
"""

import bisect
import hashlib
import itertools
import logging
import math
import platform
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from paceline.data.cache.background import Work
from paceline.data.cache.buffers import Buffers
from paceline.data.cache.entries import FeatureCache
from paceline.data.cache.folder import Cache, is_full
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import Clip
from paceline.data.lerobot.cameras.packing import Packing
from paceline.data.media.pictures import Pictures
from paceline.errors import UserError

if TYPE_CHECKING:
    from paceline.data.media.planes import Planes

log = logging.getLogger(__name__)

_PICTURE_PIXELS_PER_BYTE = 10
"""Decoding this many pixels of an image takes about as long as parsing one byte of video."""
_URGENT_READS = 4
"""The first step waits for so many, which therefore decode no frame for later."""


class Frames:
    """The entry holds episodes end to end, the costliest first. So a smaller one is the start of a larger."""

    def __init__(self, camera: Camera, cache: Cache) -> None:
        self.camera, self.cache = camera, cache
        self.shape = (len(camera), *camera.shape)
        self.why_uncached = "the cache hasn't been prepared"
        self.packing = Packing(camera)
        self.entry: FeatureCache | None = None
        self.keeps_planes = True
        """Whether the entry holds planes if the camera has any, and not RGB."""
        self._buffers, self._scratch = Buffers(), Buffers()
        self._reads = itertools.count()
        self._told_damage, self._told_trouble = threading.Lock(), threading.Lock()

    @property
    def planes(self) -> "Planes | None":
        return self.camera.planes if self.keeps_planes else None

    @property
    def row_bytes(self) -> int:
        return self.planes.size if self.planes else math.prod(self.camera.shape)

    @property
    def is_cached(self) -> bool:
        """Whether the cache has room for every frame."""
        return self.entry is not None and self.entry.rows == len(self.camera)

    @property
    def is_filled(self) -> bool:
        return self.entry is not None and not len(self.entry.unwritten(0, self.entry.rows))

    @cached_property
    def costs(self) -> np.ndarray:
        """Of decoding one frame of each clip."""
        return np.array([_cost(clip, self.camera.key) for clip in self.camera.clips])

    @cached_property
    def order(self) -> np.ndarray:
        """The clips' numbers, as the entry holds them."""
        return np.argsort(-self.costs, kind="stable")

    @property
    def name(self) -> str:
        """Of the entry."""
        digest = hashlib.sha256(self._identity + repr(self.planes or _converters()).encode())
        return f"{digest.hexdigest()[:32]}.frames"

    def read(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3)."""
        entry, out = self.entry, self._buffers.take((len(slots), *self.camera.shape))
        if entry is None:
            return self.camera.read(slots, out)
        rows, planes = self._rows_of(slots), self.planes
        missing = self._read_converted(entry, planes, rows, out) if planes else entry.read_into(rows, out)
        for place, frame in self._decode(slots, missing, None):
            if planes and frame.ndim == 1:
                planes.to_rgb(frame[None], out[place : place + 1])
            else:
                out[place] = frame
        return out

    def read_planes(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), planes.size); or what `read` gives, if any of these frames has other planes."""
        entry, out = self.entry, self._buffers.take((len(slots), self.row_bytes))
        missing = entry.read_into(self._rows_of(slots), out) if entry else list(range(len(slots)))
        for place, frame in self._decode(slots, missing, self.planes):
            if frame.ndim > 1:
                return self.read(slots)
            out[place] = frame
        return out

    def fill(self, part: int, parts: int) -> Work:
        """Decode what the entry lacks of every `parts`-th episode."""
        for number in self.order[part::parts].tolist() if self.entry else ():
            if (entry := self._entry_for(number)) is None:
                return
            clip, first = self.camera.clips[number], self._firsts.item(number)
            rows = (entry.unwritten(first, first + len(clip.frames)) - first).tolist()
            with suppress(UserError):  # it is refused when a batch needs it
                for row, frame in self.camera.decode(clip, zip(rows, rows, strict=True), self.planes):
                    self._keep(entry, first + row, frame)
                    yield

    def close(self) -> None:
        if self.entry is not None:
            self.entry.close()
        self.entry, self._buffers, self._scratch = None, Buffers(), Buffers()
        self.packing.attach(None)
        self.camera.row_groups.clear()

    @cached_property
    def _identity(self) -> bytes:
        return hashlib.sha256(self.camera.identity().encode() + self.order.tobytes()).digest()

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The row of the entry at which each clip starts."""
        lengths = np.diff(self.camera.starts)[self.order]
        return (lengths.cumsum() - lengths)[self.order.argsort()]

    def _rows_of(self, slots: np.ndarray) -> list[int]:
        owners = self.camera.starts.searchsorted(slots, "right") - 1
        return (slots - self.camera.starts[owners] + self._firsts[owners]).tolist()

    def _read_converted(
        self, entry: FeatureCache, planes: "Planes", rows: list[int], out: np.ndarray
    ) -> list[int]:
        """A few at a time, so that they stay in the processor's cache from the file to the batch."""
        count, missing = planes.at_once, []
        scratch = self._scratch.take((count, planes.size))
        for first in range(0, len(rows), count):
            part = rows[first : first + count]
            lacking = entry.read_into(part, scratch[: len(part)])
            if len(lacking) < len(part):
                planes.to_rgb(scratch[: len(part)], out[first : first + len(part)])
            missing += [first + place for place in lacking]
        return missing

    def _decode(
        self, slots: np.ndarray, places: list[int], planes: "Planes | None"
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The frames at these places in `slots`. Those that go into the cache come in its form."""
        if not places:
            return
        entry, is_urgent = self.entry, next(self._reads) < _URGENT_READS
        if (
            entry
            and entry.is_damaged
            and not entry.is_discarded
            and self._told_damage.acquire(blocking=False)
        ):
            log.warning("%s is damaged; the frames affected are decoded again.", entry.path)
        for number, wanted in self.camera.by_clip(slots[places]).items():
            clip, rows = self.camera.clips[number], [(places[place], row) for place, row in wanted]
            if entry := self._entry_for(number):
                # A fault may lie in a frame that nobody has asked for. If not, it is met again below.
                with suppress(UserError):
                    yield from self._decode_and_keep(entry, number, rows, whole_groups=not is_urgent)
                    continue
            yield from self.camera.decode(clip, rows, planes)

    def _decode_and_keep(
        self, entry: FeatureCache, number: int, wanted: list[tuple[int, int]], whole_groups: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        clip, first = self.camera.clips[number], self._firsts.item(number)
        places: dict[int, list[int]] = {}
        for place, row in wanted:
            places.setdefault(row, []).append(place)
        if whole_groups and not isinstance(clip.media, Pictures):
            for group in {clip.media.group_of(clip.frames.item(row)) for row in places}:
                start, end = (first + bisect.bisect_left(clip.frames.data, frame) for frame in group)
                for row in entry.unwritten(start, end).tolist():
                    places.setdefault(row - first, [])
        for row, frame in self.camera.decode(clip, zip(places, places, strict=True), self.planes):
            self._keep(entry, first + row, frame)
            for place in places[row]:
                yield place, frame

    def _entry_for(self, number: int) -> FeatureCache | None:
        """If this clip can be written to it."""
        entry = self.entry
        is_held = entry and entry.is_writable and self._firsts.item(number) < entry.rows
        return entry if entry and is_held and not entry.is_discarded else None

    def _keep(self, entry: FeatureCache, row: int, frame: np.ndarray) -> None:
        if frame.size != self.row_bytes or row >= entry.rows or not entry.is_writable:
            return
        try:
            entry.write([row], frame[None])
        except OSError as error:
            entry.is_writable = False
            if is_full(error):
                entry.discard()  # checkpoints may need the room
            if self._told_trouble.acquire(blocking=False):
                log.warning(
                    "%s is decoded as it is needed, because %s.", self.camera.key, self.cache.trouble(error)
                )


@cache
def _converters() -> list[str]:
    """Every decoder gives the same planes, but RGB is rounded by these."""
    from importlib.metadata import version

    return [platform.machine(), *map(version, ("av", "pillow", "torch"))]


def _cost(clip: Clip, key: str) -> float:
    if isinstance(clip.media, Pictures):
        return math.prod(clip.episode.source.specs[key].columns[0].shape[1:]) / _PICTURE_PIXELS_PER_BYTE
    return clip.media.cost(clip.frames) if len(clip.frames) else 0
