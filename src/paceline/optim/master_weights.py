"""Mixed precision with a few launches for all the weights, where autocast takes two for each.

Layers get the rounded weights that autocast would make, and the fp32 masters get the same gradients, bit for bit.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paceline.policies.extra_losses import extra_losses_of
from paceline.policies.interface import Policy
from paceline.policies.precision import Head
from paceline.policies.resnet.model import ConvNorm, FrozenBatchNorm

T = TypeVar("T")

_BUCKET_ELEMENTS = 2**24
"""A bucket's gradients arrive together. Small ones let DDP exchange some while others are computed."""
_AS_SOON_AS_READY = 2**62


class MasterWeights:
    def __init__(self, policy: Policy, dtype: torch.dtype) -> None:
        """For a built-in policy whose parameters are whole. Of any other's layers, the precision is unknown."""
        self._dtype = dtype
        scope = nn.ModuleList(policy.units()) if policy.units_take_cast_weights else policy
        users_own = set(extra_losses_of(policy).modules())
        places = [
            ((layer._parameters, name), weight.numel())
            for layer in filter(_is_rounded_by_autocast, scope.modules())
            for name, weight in layer.named_parameters(recurse=False)
            if weight.requires_grad and layer not in users_own
        ]
        self._buckets: list[list[tuple[dict[str, Any], str]]] = in_buckets(places, _BUCKET_ELEMENTS)

    @contextlib.contextmanager
    def rounded(self) -> Iterator[None]:
        """Around a forward pass that the backward pass won't repeat."""
        masters = [[owner[name] for owner, name in bucket] for bucket in self._buckets]
        try:
            for bucket, weights in zip(self._buckets, masters, strict=True):
                copies = _Cast.apply(self._dtype, *weights)
                # Autograd runs the oldest node last, which would hold every gradient back to the end.
                if copies[0].grad_fn is not None:  # a callback may have frozen them
                    copies[0].grad_fn._set_sequence_nr(_AS_SOON_AS_READY)
                _put(bucket, copies)
            yield
        finally:
            for bucket, weights in zip(self._buckets, masters, strict=True):
                _put(bucket, weights)


def in_buckets(sized: Sequence[tuple[T, int]], most: int) -> list[list[T]]:
    """Runs of items whose sizes add up to `most` or less. A larger item has a bucket to itself."""
    buckets: list[list[T]] = []
    room = -1
    for item, size in sized:
        if size > room:
            buckets.append([])
            room = most
        buckets[-1].append(item)
        room -= size
    return buckets


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an unused weight must get no update, not even its decay
        return tuple(cast_all(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in gradients if gradient is not None]
        wide = iter(cast_all(present, torch.float32) if present else ())
        return None, *(None if gradient is None else next(wide) for gradient in gradients)


def _is_rounded_by_autocast(layer: nn.Module) -> bool:
    if isinstance(layer, ConvNorm):
        return not isinstance(layer.norm, FrozenBatchNorm)  # which scales the kernel in fp32 first
    return isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) and not isinstance(layer, Head)


def _put(bucket: list[tuple[dict[str, Any], str]], weights: Sequence[Tensor]) -> None:
    for (owner, name), weight in zip(bucket, weights, strict=True):
        owner[name] = weight
