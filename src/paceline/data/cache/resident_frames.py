"""Cached frames kept on the device, so that a batch brings only their numbers across."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from paceline.data.interface import CachedFrames
from paceline.features import Batch

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**26


def spare_bytes(device: torch.device, weights: int) -> float:
    """Half of what is free, beside the whole copy of the weights that evaluation may make.

    After a few steps this leaves out all that steps need, since PyTorch holds on to what they have used.
    """
    return (torch.cuda.mem_get_info(device)[0] - 4 * weights) / 2 if device.type == "cuda" else 0


class ResidentFrames:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cameras: dict[str, Tensor] = {}
        """uint8 (slots, H, W, 3). Replaced whole, since the loader's threads read it."""

    def upload(self, cached: Mapping[str, CachedFrames], budget_bytes: float) -> None:
        """As many whole cameras as fit. The others go on arriving with each batch."""
        for key, pixels in cached.items():
            if (size := math.prod(pixels.shape)) > budget_bytes:
                continue
            try:
                frames = torch.empty(pixels.shape, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError:
                logger.warning("%s stays on the host: %s has no room for it.", key, self._device)
                continue
            count = max(1, _CHUNK_BYTES // frames[0].nbytes)
            slots = np.arange(len(frames))
            for first in range(0, len(frames), count):
                frames[first : first + count] = torch.from_numpy(pixels.read(slots[first : first + count]))
            budget_bytes -= size
            self.cameras = self.cameras | {key: frames}
            logger.info("%s now stays on %s: %.2f GB.", key, self._device, size / 1e9)

    def fill(self, batch: Batch) -> Batch:
        """Slots become images, laid out as the host's are. Batches loaded before the upload have theirs."""
        return batch | {
            key: frames.index_select(0, slots.flatten()).unflatten(0, slots.shape).movedim(-1, -3)
            for key, frames in self.cameras.items()
            if (slots := batch[key]).dtype == torch.int64
        }
