"""The run's own step, made to show its loss and gradients. It does so in place, which a CUDA graph can record."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.device.cuda_graphs import Graphed
from paceline.distributed.shards import local
from paceline.training.speedups.agreement import Reading
from paceline.training.step import Metrics, TrainStep

_SAMPLED = 2048


class ProbedStep(TrainStep):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rate = 0.0
        """The share of the peak rate. At 0 the whole update runs, but no weight moves."""
        self.samples_gradients = True
        self._loss = torch.zeros((), device=self.world.device)
        self._norm = torch.zeros((), device=self.optimizer.device)
        self._sizes = [len(_sample(value)) + 1 for value in self.optimizer.parameters.values()]
        self._gradients = torch.zeros(sum(self._sizes), device=self.optimizer.device)

    def run(self, loader: Any) -> None:
        self._loss.zero_()
        super().run(loader)

    def totals(self) -> tuple[float, float]:
        """The last step's loss on this rank, and the norm of its gradient."""
        return float(self._loss) / self.plan.batching.accumulation, float(self._norm)

    def reading(self) -> Reading:
        """All arithmetic on it is the host's, which a fault of the device's can't bend."""
        pieces = self._gradients.cpu().double().split(self._sizes)
        gradients = {}
        for (name, parameter), piece in zip(self.optimizer.parameters.items(), pieces, strict=True):
            piece[:-1] *= (local(parameter).numel() / max(1, len(piece) - 1)) ** 0.5
            gradients[name] = piece.numpy()
        return Reading(self.totals()[0], gradients)

    def sampled_weights(self) -> dict[str, np.ndarray]:
        named = self.optimizer.parameters.items()
        return {name: _sample(value).cpu().double().numpy() for name, value in named}

    @torch.no_grad()
    def nudge(self, share: float) -> None:
        """Move every weight up or down by this share of itself, at random."""
        for parameter in self.policy.parameters():
            if (weight := local(parameter)).is_floating_point():
                weight.mul_(1 + share * (torch.rand_like(weight) - 0.5).sign())

    def start_afresh(self) -> None:
        """Forget what has been recorded, and the memory that it took."""
        if self._graphed is not None:
            self._graphed = Graphed(self._without_collectives, self.world.device)
        gc.collect()
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def _rate_factor(self) -> float:
        return self.rate

    def _backward(self, loss: Tensor) -> None:
        self._loss += loss.detach()
        super()._backward(loss)

    @torch.no_grad()
    def _update(self, pace: Any) -> Metrics:
        if self.samples_gradients:
            self._gradients.zero_()
            pieces = self._gradients.split(self._sizes)
            for parameter, piece in zip(self.optimizer.parameters.values(), pieces, strict=True):
                if parameter.grad is not None:
                    piece[:-1].copy_(_sample(parameter.grad))
                    piece[-1].copy_(torch.linalg.vector_norm(local(parameter.grad), dtype=torch.float32))
            self._gradients /= self.guard.scale
        metrics = super()._update(pace)
        self._norm.copy_(metrics["grad_norm"])
        return metrics


def _sample(tensor: Tensor) -> Tensor:
    flat = local(tensor.detach()).flatten()
    return flat[:: len(flat) // _SAMPLED | 1]  # an odd stride doesn't stay in one column


@contextlib.contextmanager
def without_dropout(train_step: TrainStep) -> Iterator[bool]:
    """Yields whether the policy draws any random numbers outside of this. Those that remain, all paths draw alike."""
    places = [
        (module, "p" if isinstance(module, nn.modules.dropout._DropoutNd) else "dropout")
        for module in train_step.policy.modules()
    ]
    rates = {place: rate for place in places if isinstance(rate := getattr(*place, None), float) and rate}
    draws_more = not train_step.config.policy.capabilities.seeded_by_draws
    compiles = train_step.layout.compile.enable
    with contextlib.ExitStack() as stack:
        for place, rate in rates.items():
            setattr(*place, 0.0)
            stack.callback(setattr, *place, rate)
        if compiles and draws_more:
            from torch._inductor import config as inductor

            stack.enter_context(inductor.patch(fallback_random=True))
        yield bool(rates) or draws_more
    if compiles and (rates or draws_more):
        torch.compiler.reset()
