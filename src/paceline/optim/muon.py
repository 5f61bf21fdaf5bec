"""Muon (Jordan et al., 2024), on whole or sharded matrices. torch.optim.Muon fails on shards."""

import math

import torch
from torch import Tensor

from paceline.config.optimizer import OptimizerConfig
from paceline.distributed.shards import local, own_part, whole

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def muon_update(
    weight: Tensor,
    momentum: Tensor,
    config: OptimizerConfig,
    lr: float | Tensor,
    divisor: Tensor,
    skip: Tensor,
) -> None:
    assert weight.grad is not None and config.momentum is not None and config.weight_decay is not None
    takes_step = 1 - skip
    gradient = local(weight.grad).div_(divisor).masked_fill_(skip.bool(), 0)
    local(momentum).lerp_(gradient, takes_step * (1 - config.momentum))
    gradient.lerp_(local(momentum), config.momentum if config.nesterov else 1.0)
    matrix = orthogonalize(whole(weight.grad).flatten(1))
    direction = own_part(matrix.unflatten(1, weight.shape[1:]), weight).to(gradient.dtype)
    # This scale gives the update AdamW's size (Liu et al., 2025), so that one rate serves both.
    direction.mul_(0.2 * math.sqrt(max(matrix.shape))).add_(local(weight), alpha=config.weight_decay)
    local(weight).addcmul_(direction, takes_step * lr, value=-1)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps bring every singular value near 1. In fp32, so that layouts agree."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x
