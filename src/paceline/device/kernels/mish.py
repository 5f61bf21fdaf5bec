"""Mish from one sigmoid. PyTorch's CPU kernel evaluates exp, log and tanh, and again for the gradient."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.device.kernels import is_eager_cpu


class Mish(nn.Mish):
    def forward(self, x: Tensor) -> Tensor:
        return _Mish.apply(x) if is_eager_cpu(x) else super().forward(x)


class _Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        sigmoid, two = x.sigmoid(), x.new_full((), 2)
        gate = (two - sigmoid).mul_(sigmoid)
        gate.div_(two - gate)  # tanh(softplus(x))
        if ctx.needs_input_grad[0]:
            # The slope is gate + x × sigmoid × (1 - gate²).
            ctx.save_for_backward(torch.ops.aten.tanh_backward(sigmoid.mul_(x), gate).add_(gate))
        return gate.mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]
