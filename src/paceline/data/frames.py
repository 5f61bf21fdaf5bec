"""Where a camera's frames come from during training: the cache if they fit, and otherwise the decoder."""

import logging
import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import numpy as np

from paceline.data.cache import Cache, NotCached, write_at
from paceline.data.camera import Camera

log = logging.getLogger(__name__)

_WORTH_A_NOTICE_BYTES = 500e6


class Frames:
    def __init__(self, camera: Camera, cache: Cache) -> None:
        self.camera, self._cache = camera, cache
        self.size = len(camera) * math.prod(camera.shape)
        self.why_uncached = "the cache hasn't been prepared"
        self._entry: BinaryIO | None = None
        self._pixels: np.ndarray | None = None

    @property
    def is_cached(self) -> bool:
        return self._pixels is not None

    def prepare(self) -> None:
        if self.is_cached:
            return
        try:
            self._cache.check_fits(self.size)
            self._entry = self._cache.open(f"{self.camera.identity()}.frames", self.size, self._build)
        except NotCached as reason:
            self.why_uncached = str(reason)
            if self._cache.budget:
                log.warning("%s is decoded as it is needed, because %s.", self.camera.key, reason)
            return
        mapped = mmap.mmap(self._entry.fileno(), 0, access=mmap.ACCESS_READ)
        self._pixels = np.frombuffer(mapped, np.uint8).reshape(-1, *self.camera.shape)
        self.camera.row_groups.clear()

    def read(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3)."""
        pixels = self._pixels
        return self.camera.read(slots) if pixels is None else pixels.take(slots, axis=0)

    def close(self) -> None:
        self._pixels = None
        self.camera.row_groups.clear()
        if self._entry is not None:
            self._entry.close()

    def _build(self, descriptor: int) -> None:
        camera, frame_bytes = self.camera, math.prod(self.camera.shape)
        if self.size > _WORTH_A_NOTICE_BYTES:
            log.info("Decoding %s into %s, once: %.1f GB.", camera.key, self._cache.folder, self.size / 1e9)

        def write_clip(number: int) -> None:
            first, end = camera.starts[number : number + 2].tolist()
            rows = ((slot, slot - first) for slot in range(first, end))
            for slot, pixels in camera.decode(camera.clips[number], rows):
                write_at(descriptor, np.ascontiguousarray(pixels).data.cast("B"), slot * frame_bytes)

        on_all_cores(write_clip, len(camera.clips))


def on_all_cores(work: Callable[[int], None], count: int) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, 32)) as pool:
        list(pool.map(work, range(count)))
