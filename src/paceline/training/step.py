"""One optimizer update, and the tensors that it changes."""

import contextlib
import random
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.config.train import TrainConfig
from paceline.device.cuda_graphs import Graphed
from paceline.device.precision import Precision
from paceline.device.selection import seed_device
from paceline.distributed.buffers import RunningStats, broadcast_buffers
from paceline.distributed.layout import Layout
from paceline.distributed.packed_gradients import Packed, set_mean_gradients, take_gradients
from paceline.distributed.parallelize import accumulating
from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.features import TASK
from paceline.optim.clipping import GradientGuard
from paceline.optim.ema import Ema
from paceline.optim.master_weights import MasterWeights
from paceline.optim.optimizer import Optimizer
from paceline.optim.schedules import rate_factor
from paceline.policies.extra_losses import EXTRA, extra_losses_of
from paceline.policies.interface import Policy
from paceline.training.batch_loader import BatchLoader, MicroBatch
from paceline.training.meter import Meter
from paceline.training.plan import Plan, Progress
from paceline.training.setup.lora import unmerged

Metrics = dict[str, Tensor]


class _Pace(NamedTuple):
    """All that an update takes from the number of its step. A CUDA graph gets the floats as tensors."""

    rate_factor: float | Tensor
    ema_share: float | Tensor
    is_first: bool


class TrainStep:
    def __init__(
        self,
        config: TrainConfig,
        policy: Policy,
        model: nn.Module,
        layout: Layout,
        precision: Precision,
        plan: Plan,
        progress: Progress,
        world: World,
    ) -> None:
        self.config, self.policy, self.model, self.world = config, policy, model, world
        self.layout, self.precision, self.plan, self.progress = layout, precision, plan, progress
        self.optimizer = Optimizer(policy, config.optimizer)
        clip_norm = config.optimizer.grad_clip_norm or 0.0
        self.guard = GradientGuard(
            clip_norm, precision.name == "fp16", self.optimizer.device, config.accelerator.grad_scaler
        )
        self.exported = {
            name: value for name, value in self.optimizer.parameters.items() if not name.startswith(EXTRA)
        }
        """What trains, but for the heads of extra losses."""
        self.ema = Ema(self.exported, config.ema) if config.ema.enable else None
        self.running_stats = RunningStats(policy, world)
        self.meter = Meter(world, config.profiler)
        self._terms = policy.loss_terms()
        # FSDP swaps the weights itself, and recomputation is there so that no rounded copy is kept.
        casts = (
            precision.name != "no" and config.policy.builtin and not (layout.uses_fsdp or layout.recompute)
        )
        self._rounded = MasterWeights(policy, precision.dtype).rounded if casts else contextlib.nullcontext
        self._graphed = Graphed(self._without_collectives, world.device) if layout.graphs else None

    @property
    def replays(self) -> bool:
        return self._graphed is not None

    def stop_replaying(self) -> None:
        """The ranks still exchange gradients as under a graph, so each may do this by itself."""
        self._graphed = None

    def run(self, loader: BatchLoader) -> None:
        """Nothing in here waits for the device."""
        self.progress.step += 1
        self.progress.samples += self.plan.batching.total
        self._seed_dropout()
        ema_share = 1 - self.ema.decay(self.progress.step) if self.ema else 0.0
        pace = _Pace(float(self._rate_factor()), float(ema_share), is_first=self.progress.step == 1)
        if self.layout.graphs:
            self._replay(loader, pace)
        else:
            self._launch(loader, pace)
        if self.world.size > 1 and not self.config.policy.capabilities.constant_buffers:
            broadcast_buffers(self.policy.unwrapped)
        self.meter.count_step()

    def _launch(self, loader: BatchLoader, pace: _Pace) -> None:
        for remaining in reversed(range(self.plan.batching.accumulation)):
            with self.meter.phase("data"):
                micro = loader.take()
            with accumulating(self.model, more_follow=remaining > 0):
                with self.meter.phase("forward"):
                    metrics = self._forward(loader, micro)
                    self.meter.add(metrics)
                with self.meter.phase("backward"):
                    self._backward(metrics["loss"])
        with self.meter.phase("optimizer"):
            self.meter.add(self._update(pace))

    def _replay(self, loader: BatchLoader, pace: _Pace) -> None:
        with self.meter.phase("data"):
            micros = [loader.take() for _ in range(self.plan.batching.accumulation)]
        for micro in micros:
            micro.batch.pop(TASK, None)  # it is in the batch as tokens, where it is read at all
        # Anything but a tensor asks the host for work, such as filling the cache of frozen outputs.
        on_device = all(isinstance(value, Tensor) for micro in micros for value in micro.batch.values())
        run = (
            self._graphed if self._graphed and on_device and not pace.is_first else self._without_collectives
        )
        with self.meter.phase("graph"):
            rows, gradients = run(loader, micros, pace)
            for metrics in rows:
                self.meter.add(metrics)
        if gradients is not None:
            with self.meter.phase("optimizer"):
                set_mean_gradients(self.optimizer.parameters, gradients)
                self.meter.add(self._update(pace))

    def _without_collectives(
        self, loader: BatchLoader, micros: list[MicroBatch], pace: _Pace
    ) -> tuple[list[Metrics], Packed | None]:
        """The whole step in one process. Among several, all that comes before the exchange of gradients."""
        rows = []
        for micro in micros:
            metrics = self._forward(loader, micro)
            self._backward(metrics["loss"])
            rows.append({name: value.detach() for name, value in metrics.items()})
        if self.world.size > 1:
            return rows, take_gradients(self.optimizer.parameters, self.world.size)
        return [*rows, self._update(pace)], None

    def _forward(self, loader: BatchLoader, micro: MicroBatch) -> Metrics:
        batch = loader.inputs(micro)
        with self._rounded(), self.precision.autocast(keep_casts=not self.layout.recompute):
            outputs = self.model(batch, micro.draws)
        means = {name: outputs[name] * micro.scales[name] for name in self._terms}
        loss = torch.stack([term.weight * means[name] for name, term in self._terms.items()]).sum()
        extras = {name: value for name, value in outputs.items() if name not in means}
        terms = {f"loss/{name}": mean for name, mean in means.items() if name != "loss"}
        return {"loss": loss, **terms, **extras}

    def _backward(self, loss: Tensor) -> None:
        loss = loss / self.plan.batching.accumulation  # the exchange of gradients averages over the ranks
        with self.running_stats.unchanged() if self.layout.recompute else contextlib.nullcontext():
            (loss * self.guard.scale if self.guard.scales_loss else loss).backward()

    @torch.no_grad()
    def _update(self, pace: _Pace) -> Metrics:
        norm, divisor, skip = self.guard.assess(self.optimizer.gradient_norm(self.world.device))
        self.optimizer.step(pace.rate_factor, divisor, skip, pace.is_first)
        self.running_stats.settle(skip)
        self.policy.after_step()
        if self.ema is not None:
            self.ema.update(pace.ema_share)
        return {"grad_norm": norm}

    @property
    def lr(self) -> float:
        """The rate of the latest update."""
        return (self.config.optimizer.lr or 0.0) * self._rate_factor()

    def state(self) -> dict[str, Tensor]:
        """All the tensors but the weights that a resume needs."""
        parts = {"optimizer": self.optimizer.state, "guard": self.guard.state}
        if self.config.extra_losses:
            parts["extra_losses"] = extra_losses_of(self.policy).own_state()
        if self.config.peft is not None:
            # The exported weights are merged, which can't be undone.
            parts |= {"lora": unmerged(self.weights()), "ema": self.ema.weights if self.ema else {}}
        return {f"{part}/{name}": value for part, named in parts.items() for name, value in named.items()}

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        return self.policy.state_dict() | (self.ema.weights if averaged and self.ema else {})

    def check_gradients(self) -> None:
        """Stop a run whose gradients stay non-finite. This waits for the device."""
        streak, step = int(self.guard.longest_streak), self.progress.step
        if streak >= self.config.max_skipped_steps or streak == self.plan.steps:
            precision = ", use bf16 or fp32" if self.guard.scales_loss else ""
            raise PacelineError(
                f"The gradient was non-finite in {streak} steps in a row, up to step {step}, so training stops. "
                "Those steps were skipped, and every checkpoint is finite.\n"
                f"Lower --optimizer.lr{precision}, or look for extreme values with `paceline check`."
            )

    def _rate_factor(self) -> float:
        config = self.config
        return rate_factor(
            config.scheduler, self.progress.step - 1, self.plan.steps, config.optimizer.lr or 0
        )

    def _seed_dropout(self) -> None:
        # A hash, since the CPU's generator ignores all but 32 bits of its seed.
        seed = zlib.crc32(f"{self.config.seed}/{self.progress.step}/{self.world.rank}".encode())
        seed_device(self.world.device, seed)
        # A user's own module may draw from these.
        random.seed(seed)
        np.random.seed(seed)
