"""Image columns copied, still compressed, into a file from which any one image can be read.

Parquet hands out whole row groups only, which is too slow for shuffled reading once they don't fit in memory.
Each source file gets a region: an offset, a size and a checksum for each of its rows, and then the images.
"""

import hashlib
import itertools
import logging
import os
import struct
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from paceline.data.cache.folder import NotCached, write_at
from paceline.data.findings import Unreadable
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import Clip
from paceline.data.media.pictures import Pictures

log = logging.getLogger(__name__)

_INDEX = struct.Struct("<3Q")


class Packing:
    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._clips: dict[Pictures, list[Clip]] = defaultdict(list)
        for clip in camera.clips:
            if isinstance(clip.media, Pictures):
                self._clips[clip.media].append(clip)
        self.files = list(self._clips)
        sizes = (_INDEX.size * pictures.footer.num_rows + pictures.stored_bytes for pictures in self.files)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]
        self._entry: BinaryIO | None = None
        self._was_damaged = False

    @property
    def is_attached(self) -> bool:
        return self._entry is not None

    def write(self, descriptor: int, number: int) -> None:
        """Fill one file's region."""
        pictures, start = self.files[number], self._starts[number]
        index = np.zeros((pictures.footer.num_rows, 3), "<u8")
        end = start + index.nbytes
        # Parquet stores equal images once, so the region has room for them only once.
        offsets: dict[bytes, int] = {}
        for clip in self._clips[pictures]:
            frames = clip.frames.tolist()
            try:
                for frame, content in zip(frames, pictures.encoded(frames), strict=True):
                    digest = hashlib.sha256(content).digest()
                    if digest not in offsets:
                        if end + len(content) > self._starts[number + 1]:
                            raise NotCached(f"the images of {pictures.path} are larger than that file")
                        write_at(descriptor, memoryview(content), end)
                        offsets[digest], end = end, end + len(content)
                    index[frame] = offsets[digest], len(content), xxh3_64_intdigest(content, start + frame)
            except Unreadable as error:
                raise self._camera.refusal(clip, error) from None
        write_at(descriptor, index.data.cast("B"), start)

    def attach(self, entry: BinaryIO | None) -> None:
        """From now on the camera reads from this copy; None sends it back to the dataset."""
        for pictures, start in zip(self.files, self._starts, strict=False):
            pictures.packed = (
                None if entry is None else partial(self._read, entry, start, pictures.stored_bytes)
            )
        if self._entry is not None:
            self._entry.close()
        self._entry = entry

    def _read(self, entry: BinaryIO, start: int, most_bytes: int, frame: int) -> bytes | None:
        with suppress(OSError, struct.error):
            offset, size, mark = _INDEX.unpack(
                os.pread(entry.fileno(), _INDEX.size, start + frame * _INDEX.size)
            )
            content = os.pread(entry.fileno(), min(size, most_bytes), min(offset, self.size))
            if xxh3_64_intdigest(content, start + frame) == mark:
                return content
        if not self._was_damaged:
            self._was_damaged = True
            log.warning("%s is damaged; the images affected are read from the dataset.", entry.name)
            with suppress(OSError):
                Path(entry.name).unlink()  # so that the next run builds it anew
        return None
