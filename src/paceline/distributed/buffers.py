"""Buffers that a forward pass changes, out of the optimizer's reach: running statistics, or a codebook."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.distributed.world import World


class RunningStats:
    def __init__(self, policy: nn.Module, world: World) -> None:
        self._world = world
        layers = [
            module for module in policy.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]
        self._buffers = [
            buffer
            for layer in layers
            for buffer in (layer.running_mean, layer.running_var)
            if layer.training and buffer is not None
        ]
        self.live = any(layer.training for layer in layers)
        self._before_step = self._read() if self._buffers else torch.empty(0)

    def settle(self, skip: Tensor) -> None:
        """After a step: average over the ranks, so that all hold one model, or undo a skipped step."""
        if not self._buffers:
            return
        values = self._read()
        if self._world.size > 1:
            dist.all_reduce(values)
            values /= self._world.size
        undo = skip.to(values.device).bool() | ~values.isfinite()
        self._before_step.copy_(torch.where(undo, self._before_step, values))
        self._write(self._before_step)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around a backward pass that recomputes activations, and would count its batch twice."""
        values = self._read() if self._buffers else None
        yield
        if values is not None:
            self._write(values)

    def _read(self) -> Tensor:
        return torch.cat(self._buffers)

    def _write(self, values: Tensor) -> None:
        torch._foreach_copy_(self._buffers, values.split([len(buffer) for buffer in self._buffers]))


@torch.no_grad()
def broadcast_buffers(model: nn.Module) -> None:
    """Rank 0's count, as under torch's DDP. Otherwise a checkpoint would hold one rank's model of several."""
    for module in model.modules():
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):  # whose statistics are averaged
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    dist.broadcast(whole := buffer.contiguous(), src=0)
                    if whole is not buffer:
                        buffer.copy_(whole)
