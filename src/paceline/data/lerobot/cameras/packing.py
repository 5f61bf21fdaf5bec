"""Image columns copied, still compressed, into a file from which any one image can be read.

Parquet hands out whole row groups only, which is too slow for shuffled reading once they don't fit in memory.
Each source file gets a region: an offset, a size and a checksum for each of its rows, and then the images.
Regions are written while training runs. Processes that write the same one write the same bytes.
"""

import hashlib
import itertools
import logging
import os
import random
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from paceline.data.cache.background import Background, Work
from paceline.data.cache.folder import NotCached, remove, write_at
from paceline.data.findings import Unreadable
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.clips import Clip
from paceline.data.media.pictures import Pictures, RowGroups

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
        self.filling = Background()

    @property
    def is_attached(self) -> bool:
        return self._entry is not None

    def _fill(self, entry: BinaryIO) -> Work:
        # In an order of its own, so that ranks seldom take the same file.
        for number in random.Random().sample(range(len(self.files)), len(self.files)):
            try:
                yield from self._write(entry.fileno(), number)
            except Unreadable:
                continue  # it is refused when a batch needs it
            except (OSError, NotCached) as error:
                log.warning("%s is read straight from Parquet, which is slow: %s.", self._camera.key, error)
                self._was_damaged = True
                with suppress(OSError):
                    remove(Path(entry.name))
                    entry.truncate(0)
                return

    def _write(self, descriptor: int, number: int) -> Work:
        """Fill one file's region, unless that has been done."""
        pictures, start = self.files[number], self._starts[number]
        index = np.zeros((pictures.footer.num_rows, 3), "<u8")
        os.preadv(descriptor, [index.data], start)
        if all(index[clip.frames, 1].all() for clip in self._clips[pictures]):
            return
        # The loader's random reads would push these row groups out of the camera's.
        source = replace(pictures, groups=RowGroups(), packed=None)
        end = start + index.nbytes
        # Parquet stores equal images once, so the region has room for them only once.
        offsets: dict[bytes, int] = {}
        for clip in self._clips[pictures]:
            frames = clip.frames.tolist()
            for frame, content in zip(frames, source.encoded(frames), strict=True):
                digest = hashlib.sha256(content).digest()
                if digest not in offsets:
                    if end + len(content) > self._starts[number + 1]:
                        raise NotCached(f"the images of {pictures.path} are larger than that file")
                    write_at(descriptor, memoryview(content), end)
                    offsets[digest], end = end, end + len(content)
                index[frame] = offsets[digest], len(content), xxh3_64_intdigest(content, start + frame)
                yield
        write_at(descriptor, index.data.cast("B"), start)

    def attach(self, entry: BinaryIO | None) -> None:
        """From now on the camera reads from this copy; None sends it back to the dataset."""
        self.filling.close()
        for pictures, start in zip(self.files, self._starts, strict=False):
            pictures.packed = (
                None if entry is None else partial(self._read, entry, start, pictures.stored_bytes)
            )
        if self._entry is not None:
            self._entry.close()
        self._entry = entry
        if entry is not None and entry.writable():
            self.filling = Background([self._fill(entry)])

    def _read(self, entry: BinaryIO, start: int, most_bytes: int, frame: int) -> bytes | None:
        with suppress(OSError, struct.error):
            offset, size, mark = _INDEX.unpack(
                os.pread(entry.fileno(), _INDEX.size, start + frame * _INDEX.size)
            )
            if not size:  # not written yet
                return None
            content = os.pread(entry.fileno(), min(size, most_bytes), min(offset, self.size))
            if xxh3_64_intdigest(content, start + frame) == mark:
                return content
        if not self._was_damaged:
            self._was_damaged = True
            log.warning("%s is damaged; the images affected are read from the dataset.", entry.name)
            with suppress(OSError):
                remove(Path(entry.name))  # so that the next run builds it anew
        return None
