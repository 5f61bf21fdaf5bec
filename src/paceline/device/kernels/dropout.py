"""Dropout from 16 random bits an element. PyTorch's CPU kernel draws 64, one element at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.kernels import is_eager_cpu

_LEVELS = 2**16


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return _dropout(x, self.p) if self.training and is_eager_cpu(x) else super().forward(x)


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, rate: float) -> Tensor:
    """Scaled dot-product attention. A CPU has no fused kernel for it with dropout."""
    if not (rate and is_eager_cpu(q)):
        return F.scaled_dot_product_attention(q, k, v, visible, rate)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if visible is not None:
        scores = scores + torch.where(visible, 0, -torch.inf)
    return _dropout(scores.softmax(dim=-1), rate) @ v


def _dropout(x: Tensor, rate: float) -> Tensor:
    dropped = round(rate * _LEVELS)
    if not 0 < dropped < _LEVELS:
        return F.dropout(x, rate)
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = words.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
    return x * levels.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
