"""Dropout from 16 random bits an element. PyTorch's CPU kernel draws 64, one element at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.kernels import is_eager_cpu

_LEVELS = 2**16


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and 0 < dropped < _LEVELS and is_eager_cpu(x)):
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = words.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
        return x * levels.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: Dropout) -> Tensor:
    """Scaled dot-product attention. A CPU has no fused kernel for it with dropout."""
    rate = dropout.p if dropout.training else 0.0
    if not (rate and is_eager_cpu(q)):
        return F.scaled_dot_product_attention(q, k, v, visible, rate)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if visible is not None:
        scores = scores + torch.where(visible, 0, -torch.inf)
    return dropout(scores.softmax(dim=-1)) @ v
