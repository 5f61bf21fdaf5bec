"""Where a camera's frames come from during training: the cache if they fit, and otherwise the decoder."""

import logging
import math
import mmap
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import numpy as np

from paceline.data import pictures
from paceline.data.buffers import Buffers
from paceline.data.cache import Cache, NotCached, write_at
from paceline.data.camera import Camera
from paceline.data.packing import Packing
from paceline.data.prefetch import on_all_cores

log = logging.getLogger(__name__)

_WORTH_A_NOTICE_BYTES = 500e6


class Frames:
    def __init__(self, camera: Camera, cache: Cache) -> None:
        self.camera, self._cache = camera, cache
        self.size = len(camera) * math.prod(camera.shape)
        self.why_uncached = "the cache hasn't been prepared"
        self._buffers = Buffers()
        self._packing = Packing(camera)
        self._entry: BinaryIO | None = None
        self.pixels: np.ndarray | None = None
        """uint8 (slots, H, W, 3), once they are cached."""

    @property
    def is_cached(self) -> bool:
        return self.pixels is not None

    def prepare(self) -> None:
        if self._entry is not None:
            return
        try:
            content = self._open("frames", self.size, self._write_clip, len(self.camera.clips))
            self.pixels = np.frombuffer(content, np.uint8).reshape(-1, *self.camera.shape)
        except NotCached as reason:
            self.why_uncached = str(reason)
            if self._cache.budget:
                log.warning("%s is decoded as it is needed, because %s.", self.camera.key, reason)
            if self._packing.size > pictures.ROW_GROUP_BYTES:
                self._pack()

    def read(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3)."""
        pixels, out = self.pixels, self._buffers.take((len(slots), *self.camera.shape))
        # Any mode but "raise" copies straight into `out`.
        return self.camera.read(slots, out) if pixels is None else pixels.take(slots, 0, out, mode="clip")

    def close(self) -> None:
        self.pixels, self._buffers = None, Buffers()
        self._packing.attach(None)
        self.camera.row_groups.clear()
        if self._entry is not None:
            self._entry.close()
            self._entry = None

    def _pack(self) -> None:
        packing = self._packing
        try:
            packing.attach(self._open("images", packing.size, packing.write, len(packing.files)))
        except NotCached as reason:
            log.warning(
                "%s is read straight from Parquet, which is slow, because %s.", self.camera.key, reason
            )

    def _open(self, kind: str, size: int, write_part: Callable[[int, int], None], parts: int) -> mmap.mmap:
        def build(descriptor: int) -> None:
            if size > _WORTH_A_NOTICE_BYTES:
                log.info("Caching %s in %s, once: %.1f GB.", self.camera.key, self._cache.folder, size / 1e9)
            list(on_all_cores(partial(write_part, descriptor), range(parts)))
            self.camera.row_groups.clear()

        self._cache.check_fits(size)  # first, because an identity takes a look at every file
        self._entry = self._cache.open(f"{self.camera.identity()}.{kind}", size, build)
        return mmap.mmap(self._entry.fileno(), 0, access=mmap.ACCESS_READ)

    def _write_clip(self, descriptor: int, number: int) -> None:
        first, end = self.camera.starts[number : number + 2].tolist()
        rows = ((slot, slot - first) for slot in range(first, end))
        for slot, pixels in self.camera.decode(self.camera.clips[number], rows):
            write_at(descriptor, np.ascontiguousarray(pixels).data.cast("B"), slot * pixels.size)
