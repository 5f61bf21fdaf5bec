"""Random numbers that are a function of (seed, name, step, position in the global batch).

Philox is counter-based and every sample takes a fixed share of the counter. So a rank computes its own
slice alone, and gets the numbers that one process would have had at those positions.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

_WORDS_PER_COUNT = 4


@dataclass(frozen=True)
class Draw:
    """The random numbers of one sample: float32 in [0, 1), standard normal, or int64 in [0, high)."""

    kind: Literal["uniform", "normal", "integer"]
    shape: tuple[int, ...] = ()
    high: int = 0


def draw(
    specs: Mapping[str, Draw], *, seed: int, step: int, first: int, count: int
) -> dict[str, torch.Tensor]:
    """A CPU tensor (count, *shape) for each spec, for the positions from `first` on."""
    return {name: _draw_one(name, spec, seed, step, first, count) for name, spec in specs.items()}


def _draw_one(name: str, spec: Draw, seed: int, step: int, first: int, count: int) -> torch.Tensor:
    size = math.prod(spec.shape)
    stride = -(-size // _WORDS_PER_COUNT)
    source = np.random.Philox(
        key=np.array([seed % 2**64, zlib.crc32(name.encode())], dtype=np.uint64),
        counter=np.array([first * stride, 0, step, 0], dtype=np.uint64),
    )
    words = source.random_raw((count, stride * _WORDS_PER_COUNT))[:, :size]
    upper = (words >> np.uint64(32)) * 2.0**-32
    if spec.kind == "integer":
        values = (upper * spec.high).astype(np.int64)
    elif spec.kind == "uniform":
        # Only as many bits as float32 holds, or rounding could reach 1.
        values = ((words >> np.uint64(40)) * 2.0**-24).astype(np.float32)
    else:
        # Box-Muller, because NumPy's own normals use a varying number of words.
        lower = (words & np.uint64(2**32 - 1)) * 2.0**-32
        values = (np.sqrt(-2 * np.log1p(-upper)) * np.cos(2 * np.pi * lower)).astype(np.float32)
    return torch.from_numpy(values.reshape(count, *spec.shape))
