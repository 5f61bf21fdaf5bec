"""Reads the sample tables of a plain MP4 file (ISO 14496-12), without touching its frames.

A demuxer would read the whole file for the same answer, which takes minutes on a large dataset, and PyAV's
index of a stream lacks the times at which frames are shown.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paceline.data.findings import Unreadable

_VISUAL_ENTRY_BYTES = 78


@dataclass(frozen=True)
class Packets:
    """A video's packets, in decoding order."""

    offsets: np.ndarray
    sizes: np.ndarray
    seconds: np.ndarray
    """When each is shown."""
    is_key: np.ndarray
    is_shown: np.ndarray
    """False for those that an edit list cuts, which are only there for others to refer to."""
    description: bytes | None
    """Equal for files that one decoder can take turns on, and that are turned alike."""


def read_packets(descriptor: int) -> Packets | None:
    """None for another container, or for an MP4 that is fragmented or spliced."""
    movie = _read_movie(descriptor)
    if movie is None:
        return None
    try:
        boxes = dict(_boxes(movie))
        if b"mvex" in boxes:
            return None
        for kind, track in _boxes(movie):
            if kind == b"trak" and _find(track, b"mdia", b"hdlr")[8:12] == b"vide":
                return _read_track(track, boxes[b"mvhd"])
    except (LookupError, ValueError, ZeroDivisionError, struct.error):
        pass  # FFmpeg has the last word on what looks malformed.
    return None


def _read_movie(descriptor: int) -> memoryview | None:
    length, position = os.fstat(descriptor).st_size, 0
    while position + 8 <= length:
        size, kind, large = struct.unpack(">I4sQ", os.pread(descriptor, 16, position).ljust(16, b"\0"))
        if position == 0 and kind != b"ftyp":
            return None
        header, size = (16, large) if size == 1 else (8, size or length - position)
        if size < header or position + size > length:
            break
        if kind == b"moov":
            return memoryview(os.pread(descriptor, size - header, position + header))
        position += size
    raise Unreadable("truncated_file", "is truncated: its index of frames is missing")


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    position = 0
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        if size < 8:
            return
        yield kind, data[position + 8 : position + size]
        position += size


def _find(data: memoryview, *path: bytes) -> memoryview:
    for kind in path:
        data = dict(_boxes(data))[kind]
    return data


def _timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _entries(box: memoryview, width: int, dtype: str = ">u4", skip: int = 4) -> np.ndarray:
    """The columns of a table that follows its own length."""
    (count,) = struct.unpack_from(">I", box, skip)
    return np.frombuffer(box, dtype, count * width, skip + 4).astype(np.int64).reshape(count, width).T


def _read_track(track: memoryview, movie_header: memoryview) -> Packets | None:
    tables = dict(_boxes(_find(track, b"mdia", b"minf", b"stbl")))
    descriptions = list(_boxes(tables[b"stsd"][8:]))
    edit = _read_edit(track)
    if len(descriptions) != 1 or edit is None:
        return None

    common_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    sizes = np.full(count, common_size) if common_size else _entries(tables[b"stsz"], 1, skip=8)[0]
    (chunks,) = _entries(tables[b"co64"], 1, ">u8") if b"co64" in tables else _entries(tables[b"stco"], 1)
    first_chunks, run_counts, _ = _entries(tables[b"stsc"], 3)
    per_chunk = np.repeat(run_counts, np.diff(first_chunks, append=len(chunks) + 1))
    before = sizes.cumsum() - sizes
    offsets = before + np.repeat(chunks - before[per_chunk.cumsum() - per_chunk], per_chunk)

    repeats, deltas = _entries(tables[b"stts"], 2)
    durations = np.repeat(deltas, repeats)
    ticks = durations.cumsum() - durations
    if b"ctts" in tables:
        repeats, delays = _entries(tables[b"ctts"], 2, ">i4")
        ticks = ticks + np.repeat(delays, repeats)
    if len(ticks) != count:
        return None
    wait, skipped, duration = edit
    scale, movie_scale = _timescale(_find(track, b"mdia", b"mdhd")), _timescale(movie_header)
    seconds, is_shown = (ticks - skipped) / scale + wait / movie_scale, np.ones(count, bool)
    if duration is not None:
        is_shown = (skipped <= ticks) & (
            ticks < skipped + (duration * scale + movie_scale // 2) // movie_scale
        )

    is_key = np.full(count, b"stss" not in tables)
    if b"stss" in tables:
        is_key[_entries(tables[b"stss"], 1)[0] - 1] = True

    (codec, entry), header = descriptions[0], _find(track, b"tkhd")
    # Bit rates differ from file to file, and mean nothing to a decoder.
    settings = [kind + bytes(body) for kind, body in _boxes(entry[_VISUAL_ENTRY_BYTES:]) if kind != b"btrt"]
    matrices = _matrix(movie_header, 48 if movie_header[0] else 36), _matrix(header, 52 if header[0] else 40)
    description = b"".join([codec, entry[:_VISUAL_ENTRY_BYTES], *settings, *matrices])
    return Packets(offsets, sizes, seconds, is_key, is_shown, description)


def _matrix(header: memoryview, start: int) -> memoryview:
    return header[start : start + 36]


def _read_edit(track: memoryview) -> tuple[int, int, int | None] | None:
    """The pause at the start, the ticks skipped and the duration, unless the edit list does more than that."""
    if b"edts" not in dict(_boxes(track)):
        return 0, 0, None
    box = _find(track, b"edts", b"elst")
    match list(struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:])):
        case [(duration, skipped, _)] if skipped >= 0 and duration:
            return 0, skipped, duration
        case [(wait, -1, _), (duration, skipped, _)] if skipped >= 0 and duration:
            return wait, skipped, duration
    return None
