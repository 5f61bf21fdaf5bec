"""Convolutions and GroupNorm over time, for features (B, C, T) that lie in memory as (B, T, C).

On a CPU, a short convolution is three times faster as matrix products than in oneDNN.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.kernels import is_eager_cpu
from paceline.device.kernels.onednn import faster_products
from paceline.device.kernels.winograd import MAX_PRODUCTS, transform_kernel, winograd

_TILE = 4
_MIN_ROWS = 64  # with fewer, transforming the kernel costs more than it saves
_MAX_LENGTH = 128  # the transforms are dense over time
_MAX_KEPT_KERNEL = 2**21  # a larger one is transformed again in the backward pass, to save memory


class Conv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        if not _pays(x):
            return super().forward(x)
        (size,), (stride,) = self.kernel_size, self.stride
        if size == 1:
            return F.linear(x.mT[:, ::stride], self.weight[..., 0], self.bias).mT
        plan = _conv_plan(x.shape[2], size, stride, self.padding[0], x.dtype)
        return _Convolution.apply(x, self.weight, self.bias, plan)


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not _pays(x):
            return super().forward(x)
        size, stride, padding = self.kernel_size[0], self.stride[0], int(self.padding[0])
        length = (x.shape[2] - 1) * stride + size - 2 * padding
        spread, taps, gather = _conv_plan(length, size, stride, padding, x.dtype)
        return _Convolution.apply(x, self.weight.transpose(0, 1), self.bias, _Plan(gather.T, taps, spread.T))


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 3 or not is_eager_cpu(x):
            return super().forward(x)
        # As a channels-last image, which needs no copy and is vectorized over the channels.
        return super().forward(x.unsqueeze(2)).squeeze(2)


def _pays(x: Tensor) -> bool:
    return is_eager_cpu(x) and x.shape[0] * x.shape[2] >= _MIN_ROWS and x.shape[2] <= _MAX_LENGTH


class _Plan(NamedTuple):
    """The transforms of all tiles at once, with the padding and the stride built in."""

    spread: Tensor  # (products × tiles, T)
    taps: Tensor  # (products, kernel size)
    gather: Tensor  # (T', products × tiles)


@cache
def _conv_plan(length: int, size: int, stride: int, padding: int, dtype: torch.dtype) -> _Plan:
    outputs = (length + 2 * padding - size) // stride + 1
    tile = min(_TILE, outputs, MAX_PRODUCTS + 1 - size) if stride == 1 else 1
    spread, taps, gather = (
        winograd(tile, size) if tile > 1 else (np.eye(size), np.eye(size), np.ones((1, size)))
    )
    products, starts = len(taps), range(0, outputs, max(tile, 1))
    spread_all = np.stack(
        [spread @ np.eye(products, length, start * stride - padding) for start in starts], axis=1
    )
    gather_all = np.stack([np.eye(outputs, len(gather), -start) @ gather for start in starts], axis=2)
    matrices = spread_all.reshape(-1, length), taps, gather_all.reshape(outputs, -1)
    return _Plan(*(torch.from_numpy(matrix).to(dtype) for matrix in matrices))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, plan: _Plan) -> Tensor:
        inputs, kernels = _to_products(plan.spread, x, len(plan.taps)), transform_kernel(plan.taps, weight)
        ctx.plan = plan
        ctx.save_for_backward(inputs, weight, kernels if weight.numel() <= _MAX_KEPT_KERNEL else None)
        return _from_products(plan.gather, _multiply(inputs, kernels.mT), len(x)).add_(bias).mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (inputs, weight, kernels) = ctx.plan, ctx.saved_tensors
        grads = _to_products(plan.gather.T, grad, len(plan.taps))
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            kernels = transform_kernel(plan.taps, weight) if kernels is None else kernels
            grad_x = _from_products(plan.spread.T, _multiply(grads, kernels), len(grad)).mT
        if ctx.needs_input_grad[1]:
            by_tap = plan.taps.T @ _multiply(grads.mT, inputs).flatten(1)
            grad_weight = by_tap.view(-1, *weight.shape[:2]).permute(1, 2, 0).contiguous()
        return grad_x, grad_weight, grad.mT.sum((0, 1)), None


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    with faster_products():  # the transforms are too narrow to gain by it
        return torch.bmm(left, right)


def _to_products(matrix: Tensor, x: Tensor, products: int) -> Tensor:
    """(B, C, T) -> (products, tiles × B, C)"""
    return (matrix @ x.permute(2, 0, 1).flatten(1)).view(products, -1, x.shape[1])


def _from_products(matrix: Tensor, products: Tensor, batch: int) -> Tensor:
    """(products, tiles × B, C) -> (B, T, C)"""
    return torch.bmm(
        matrix.expand(batch, -1, -1), products.view(-1, batch, products.shape[2]).transpose(0, 1)
    )
