"""For models that draw random numbers of their own, so that their scores repeat too."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from paceline.inference.interface import Situation
from paceline.inference.predictor import PolicyPredictor


def seed_generators(key: str) -> None:
    """Only inside `PolicyPredictor.evaluating`, which puts them back."""
    seed = zlib.crc32(key.encode())
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class SeededPredictor(PolicyPredictor):
    """`evaluating` puts the generators back, so without a seed such a model would repeat one noise for ever."""

    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        chunks = []
        for first in range(0, len(situations), width):
            seed_generators(f"{situations[first].seed}/{situations[first].step}")
            chunks += super().chunks(situations[first : first + width], width)
        return chunks
