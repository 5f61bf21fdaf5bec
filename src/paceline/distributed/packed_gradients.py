"""Under CUDA graphs, replicas average all their gradients in one collective, which is no part of the graph.

That gives up DDP's overlap. In return no rank depends on when another records, or whether it does.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

Packed = tuple[Tensor, list[str]]
"""Gradients end to end, each in the order of its memory, and the names of their parameters."""


def take_gradients(parameters: Mapping[str, Tensor], ranks: int) -> Packed:
    """This rank's share of the mean. The parameters are left without gradients."""
    gradients = {name: value.grad for name, value in parameters.items() if value.grad is not None}
    for parameter in parameters.values():
        parameter.grad = None
    flat = torch.cat([gradient.as_strided([gradient.numel()], [1]) for gradient in gradients.values()])
    return flat.div_(ranks), list(gradients)


def set_mean_gradients(parameters: Mapping[str, Tensor], packed: Packed) -> None:
    flat, names = packed
    dist.all_reduce(flat)
    owners = [parameters[name] for name in names]
    for owner, piece in zip(owners, flat.split([owner.numel() for owner in owners]), strict=True):
        owner.grad = piece.as_strided(owner.shape, owner.stride())
