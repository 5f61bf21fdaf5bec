"""An exponential moving average of the trainable weights, sharded as they are."""

import functools
from collections.abc import Mapping

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from paceline.config.optimizer import EmaConfig
from paceline.distributed.shards import local


class Ema:
    def __init__(self, parameters: Mapping[str, Tensor], config: EmaConfig) -> None:
        self._parameters, self._config = parameters, config
        self.weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    @torch.no_grad()
    def update(self, share: float | Tensor) -> None:
        """Move this share of the way to the weights: 1 - decay."""
        averages = [local(average) for average in self.weights.values()]
        current = [local(parameter) for parameter in self._parameters.values()]
        # A lone tensor would be read back, and taken as a number.
        torch._foreach_lerp_(
            averages, current, [share] * len(current) if isinstance(share, Tensor) else share
        )

    def decay(self, step: int) -> float:
        config = self._config
        age = step - config.update_after_step - 1
        if age <= 0:
            return 0.0
        if config.sigma_rel is not None:
            return float((age / (age + 1)) ** _exponent(config.sigma_rel))
        if config.decay is not None:
            return config.decay
        return max(config.min_decay, min(1 - (1 + age / config.inv_gamma) ** -config.power, config.max_decay))


@functools.cache
def _exponent(sigma_rel: float) -> float:
    """The x for which weights that grow as t ** (x - 1) over a run of length 1 have this deviation (EDM2)."""
    x = Polynomial([0, 1])
    return float(((x + 1) ** 2 * (x + 2) - x / sigma_rel**2).roots().real.max())
