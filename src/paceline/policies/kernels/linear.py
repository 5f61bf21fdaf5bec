"""Linear layers through oneDNN. MKL, which PyTorch calls for them, leaves AVX-512 unused on AMD's processors."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.kernels import is_eager_cpu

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


@cache
def onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_f")) and str(cpu.get("cpu_name")).startswith("AMD")


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, by the operator that inductor emits."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return onednn_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        return (
            None if weight is None else onednn_product(grad, weight.T),
            None if x is None else onednn_product(rows.T, x.flatten(0, -2).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
