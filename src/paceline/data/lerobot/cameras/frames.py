"""Where a camera's frames come from during training: the cache if they fit, and otherwise the decoder."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from paceline.data.cache.buffers import Buffers
from paceline.data.cache.entries import FeatureCache, Write, entry_size
from paceline.data.cache.folder import Cache, NotCached
from paceline.data.lerobot.cameras.camera import Camera
from paceline.data.lerobot.cameras.packing import Packing
from paceline.data.media import pictures
from paceline.data.prefetch import on_all_cores

log = logging.getLogger(__name__)

_WORTH_A_NOTICE_BYTES = 500e6


class Frames:
    def __init__(self, camera: Camera, cache: Cache) -> None:
        self.camera, self._cache = camera, cache
        self.shape = (len(camera), *camera.shape)
        self.size = math.prod(self.shape)
        self.why_uncached = "the cache hasn't been prepared"
        self._buffers = Buffers()
        self._packing = Packing(camera)
        self._cached: FeatureCache | None = None
        self._was_damaged = False

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    def prepare(self) -> None:
        if self.is_cached or self._packing.is_attached:
            return
        rows = len(self.camera), math.prod(self.camera.shape)
        try:
            name = self._name("frames", entry_size(*rows))
            self._cached = FeatureCache(self._cache, name, *rows, self._fill)
        except NotCached as reason:
            self.why_uncached = str(reason)
            if self._cache.budget:
                log.warning("%s is decoded as it is needed, because %s.", self.camera.key, reason)
            if self._packing.size > pictures.ROW_GROUP_BYTES:
                self._pack()

    def read(self, slots: np.ndarray) -> np.ndarray:
        """uint8 (len(slots), H, W, 3)."""
        cached, out = self._cached, self._buffers.take((len(slots), *self.camera.shape))
        if cached is None:
            return self.camera.read(slots, out)
        if damaged := cached.read_into(slots.tolist(), out):
            if not self._was_damaged:
                self._was_damaged = True
                log.warning("%s is damaged; the frames affected are decoded again.", cached.path)
            out[damaged] = decoded = self.camera.read(slots[damaged])
            with suppress(OSError):  # they are then decoded each time
                cached.write(slots[damaged].tolist(), decoded)
        return out

    def close(self) -> None:
        if self._cached is not None:
            self._cached.close()
        self._cached, self._buffers = None, Buffers()
        self._packing.attach(None)
        self.camera.row_groups.clear()

    def _name(self, kind: str, size: int) -> str:
        self._cache.check_fits(size)  # first, because an identity takes a look at every file
        return f"{self.camera.identity()}.{kind}"

    def _pack(self) -> None:
        packing = self._packing

        def build(descriptor: int) -> None:
            self._build(packing.size, partial(packing.write, descriptor), len(packing.files))

        try:
            packing.attach(self._cache.open(self._name("images", packing.size), packing.size, build))
        except NotCached as reason:
            log.warning(
                "%s is read straight from Parquet, which is slow, because %s.", self.camera.key, reason
            )

    def _fill(self, write: Write) -> None:
        self._build(self.size, partial(self._write_clip, write), len(self.camera.clips))

    def _build(self, size: int, write_part: Callable[[int], None], parts: int) -> None:
        if size > _WORTH_A_NOTICE_BYTES:
            log.info("Caching %s in %s, once: %.1f GB.", self.camera.key, self._cache.folder, size / 1e9)
        list(on_all_cores(write_part, range(parts)))
        self.camera.row_groups.clear()

    def _write_clip(self, write: Write, number: int) -> None:
        first, end = self.camera.starts[number : number + 2].tolist()
        rows = ((slot, slot - first) for slot in range(first, end))
        for slot, pixels in self.camera.decode(self.camera.clips[number], rows):
            write([slot], pixels[None])
