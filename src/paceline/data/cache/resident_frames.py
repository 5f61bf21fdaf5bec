"""Cached frames kept on the device, so that a batch brings only their numbers across."""

import logging
import math
from collections.abc import Callable, Container, Mapping

import numpy as np
import torch
from torch import Tensor

from paceline.data.interface import CachedFrames
from paceline.errors import UserError
from paceline.features import Batch

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**26


def spare_bytes(device: torch.device, weights: int, graphs: bool) -> float:
    """Half of what is free, beside the whole copy of the weights that evaluation may make.

    After a few steps this leaves out all that steps need, since PyTorch holds on to what they have used.
    Evaluation reuses that, unless it is a graph's, and may then need as much again.
    """
    if device.type != "cuda":
        return 0
    of_graphs = graphs * (torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))
    return (torch.cuda.mem_get_info(device)[0] - 4 * weights - of_graphs) / 2


def is_ready(frames: CachedFrames) -> bool:
    """Whether an upload would decode nothing, or too little to notice."""
    return math.prod(frames.shape) <= _CHUNK_BYTES or frames.is_filled


class ResidentFrames:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cameras: dict[str, Tensor] = {}
        """uint8 (slots, H, W, 3), or rows of planes. Replaced whole, since the loader's threads read it."""

    def upload(
        self, cached: Mapping[str, CachedFrames], budget_bytes: float, as_planes: Container[str] = ()
    ) -> None:
        """As many whole cameras as fit. The others go on arriving with each batch."""
        for key, pixels in cached.items():
            planes = pixels.planes if key in as_planes else None
            shape = (pixels.shape[0], planes.size) if planes else pixels.shape
            if (size := math.prod(shape)) > budget_bytes:
                continue
            try:
                frames = torch.empty(shape, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError:
                logger.warning("%s stays on the host: %s has no room for it.", key, self._device)
                continue
            if not _copy(pixels.read_planes if planes else pixels.read, frames):
                continue
            budget_bytes -= size
            self.cameras = self.cameras | {key: frames}
            logger.info("%s now stays on %s: %.2f GB.", key, self._device, size / 1e9)

    def fill(self, batch: Batch) -> Batch:
        """Slots become frames, laid out as the host's are. Batches loaded before the upload have theirs."""
        return batch | {
            key: _select(frames, slots)
            for key, frames in self.cameras.items()
            if (slots := batch[key]).dtype == torch.int64
        }


def _copy(read: Callable[[np.ndarray], np.ndarray], frames: Tensor) -> bool:
    """False if a frame has other planes, or is faulty. No batch may ever need it."""
    count, slots = max(1, _CHUNK_BYTES // frames[0].nbytes), np.arange(len(frames))
    for first in range(0, len(frames), count):
        try:
            part = read(slots[first : first + count])
        except UserError:
            return False
        if part.ndim != frames.ndim:
            return False
        frames[first : first + count] = torch.from_numpy(part)
    return True


def _select(frames: Tensor, slots: Tensor) -> Tensor:
    chosen = frames.index_select(0, slots.flatten()).unflatten(0, slots.shape)
    return chosen if frames.ndim == 2 else chosen.movedim(-1, -3)
