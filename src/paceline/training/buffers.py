"""Buffers that a model changes in its forward pass, such as a codebook or a running mean."""

import torch
import torch.distributed as dist
from torch import nn

from paceline.training.callbacks import Callback, RunState


class ShareBuffers(Callback):
    """Rank 0's count, as under torch's DDP. Otherwise a checkpoint would hold one rank's model of several."""

    @torch.no_grad()
    def on_step(self, run: RunState) -> None:
        for module in run.policy.modules():
            if not isinstance(module, nn.modules.batchnorm._BatchNorm):  # whose statistics are averaged
                for name, buffer in module.named_buffers(recurse=False):
                    if name not in module._non_persistent_buffers_set:
                        dist.broadcast(whole := buffer.contiguous(), src=0)
                        if whole is not buffer:
                            buffer.copy_(whole)
