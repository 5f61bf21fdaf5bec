"""Image columns copied, still compressed, into a file from which any one image can be read.

Parquet hands out whole row groups only, which is too slow for shuffled reading once they don't fit in memory.
Each source file gets a region: an offset and a size for each of its rows, and then the images.
"""

import hashlib
import itertools
import mmap
from collections import defaultdict

import numpy as np

from paceline.data.cache import NotCached, write_at
from paceline.data.camera import Camera, Clip
from paceline.data.findings import Unreadable
from paceline.data.pictures import Pictures

_INDEX_BYTES = 16


class Packing:
    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._clips: dict[Pictures, list[Clip]] = defaultdict(list)
        for clip in camera.clips:
            if isinstance(clip.media, Pictures):
                self._clips[clip.media].append(clip)
        self.files = list(self._clips)
        sizes = (_INDEX_BYTES * pictures.footer.num_rows + pictures.stored_bytes for pictures in self.files)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def write(self, descriptor: int, number: int) -> None:
        """Fill one file's region."""
        pictures, start = self.files[number], self._starts[number]
        index = np.zeros((pictures.footer.num_rows, 2), np.int64)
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
                    index[frame] = offsets[digest], len(content)
            except Unreadable as error:
                raise self._camera.refusal(clip, error) from None
        write_at(descriptor, index.data.cast("B"), start)

    def attach(self, content: mmap.mmap | None) -> None:
        """From now on the camera reads from this copy; None sends it back to the dataset."""
        for pictures, start in zip(self.files, self._starts, strict=False):
            pictures.packed = None
            if content is not None:
                pictures.packed = (
                    content,
                    np.frombuffer(content, np.int64, 2 * pictures.footer.num_rows, start).reshape(-1, 2),
                )
