"""Convolution with fewer multiplications (Lavin and Gray, 2016).

A product of polynomials is known from its values at a few points. Read backwards, that gives a tile of
m outputs of a kernel with r taps from m + r - 1 products in place of m × r:

    outputs = gather @ ((taps @ kernel) * (spread @ inputs))

Summed over channels, each of those products is a matrix product, and the three transforms are cheap.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

# Rounding errors grow quickly with more points than these and infinity.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0, 2.0, -0.5)
MAX_PRODUCTS = len(_POINTS) + 1


class Transforms(NamedTuple):
    spread: np.ndarray  # (products, inputs)
    taps: np.ndarray  # (products, kernel size)
    gather: np.ndarray  # (outputs, products)


def winograd(outputs: int, size: int) -> Transforms:
    products = outputs + size - 1

    def values(coefficients: int) -> np.ndarray:
        finite = np.vander(_POINTS[: products - 1], coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    return Transforms(np.linalg.inv(values(products)).T, values(size), values(outputs).T)


def transform_kernel(taps: Tensor, weight: Tensor) -> Tensor:
    """(C', C, *kernel) -> (products, C', C). By output channel, which stays in the cache: twice as fast."""
    return taps.expand(len(weight), -1, -1).bmm(weight.flatten(2).mT).transpose(0, 1)
