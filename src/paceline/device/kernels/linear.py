"""Linear layers through oneDNN, where that is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.kernels import is_eager_cpu
from paceline.device.kernels.onednn import faster_products, onednn_is_faster

_MIN_ROWS = 64
_MIN_PRODUCTS = 2**24  # with fewer, oneDNN's set-up costs more than it saves


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_eager_cpu(x) and x.dtype == torch.float32 and onednn_is_faster():
        rows = x.shape[:-1].numel()
        if rows >= _MIN_ROWS and rows * weight.numel() >= _MIN_PRODUCTS:
            return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        with faster_products():
            return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        with faster_products():
            return (
                None if weight is None else grad @ weight,
                None if x is None else rows.T @ x.flatten(0, -2),
                rows.sum(0) if ctx.needs_input_grad[2] else None,
            )
