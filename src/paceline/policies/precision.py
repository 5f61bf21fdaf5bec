"""Keep parts of a policy in fp32 while the rest runs under autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class Head(nn.Linear):
    """An output layer that computes in fp32: bf16 would round an action to one part in 256."""

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            return super().forward(features.to(self.weight.dtype))
