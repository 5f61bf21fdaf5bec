"""One optimizer update, and the tensors that it changes."""

import contextlib
import zlib

import torch
from torch import Tensor, nn

from paceline.config.train import TrainConfig
from paceline.engine.ema import Ema
from paceline.engine.feed import Feed, MicroBatch
from paceline.engine.guard import GradientGuard
from paceline.engine.layout import Layout
from paceline.engine.lora import unmerged
from paceline.engine.meter import Meter
from paceline.engine.optimizer import Optimizer
from paceline.engine.parallelize import accumulating
from paceline.engine.plan import Plan, Progress
from paceline.engine.precision import Precision
from paceline.engine.running_stats import RunningStats
from paceline.engine.schedules import rate_factor
from paceline.engine.world import World
from paceline.errors import PacelineError
from paceline.policies.interface import Policy


class Trainer:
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
        self.guard = GradientGuard(clip_norm, precision.name == "fp16", self.optimizer.device)
        self.ema = Ema(self.optimizer.parameters, config.ema) if config.ema.enable else None
        self.running_stats = RunningStats(policy, world)
        self.meter = Meter(world, config.profiler)
        self._terms = policy.loss_terms()

    def step(self, feed: Feed) -> None:
        """Nothing in here waits for the device."""
        self.progress.step += 1
        self.progress.samples += self.plan.batching.total
        self._seed_dropout()
        for remaining in reversed(range(self.plan.batching.accumulation)):
            with self.meter.phase("data"):
                micro = feed.take()
            with accumulating(self.model, more_follow=remaining > 0):
                with self.meter.phase("forward"):
                    loss = self._loss(feed, micro)
                with self.meter.phase("backward"):
                    self._backward(loss)
        with self.meter.phase("optimizer"):
            self._update()
        self.meter.count_step()

    def _loss(self, feed: Feed, micro: MicroBatch) -> Tensor:
        batch = feed.inputs(micro)
        with self.precision.autocast():
            outputs = self.model(batch, micro.draws)
        # Each pass estimates the global mean, so that their average is that mean, however padding falls.
        passes = self.world.size * self.plan.batching.accumulation
        means = {name: outputs[name] * (passes / micro.counts[name]) for name in self._terms}
        loss = torch.stack([term.weight * means[name] for name, term in self._terms.items()]).sum()
        extras = {name: value for name, value in outputs.items() if name not in means}
        terms = {f"loss/{name}": mean for name, mean in means.items() if name != "loss"}
        self.meter.add({"loss": loss, **terms, **extras})
        # DDP and FSDP average over the ranks.
        return loss / self.plan.batching.accumulation

    def _backward(self, loss: Tensor) -> None:
        with self.running_stats.unchanged() if self.layout.recompute else contextlib.nullcontext():
            (loss * self.guard.scale if self.guard.scales_loss else loss).backward()

    @torch.no_grad()
    def _update(self) -> None:
        norm, divisor, skip = self.guard.judge(self.optimizer.gradient_norm(self.world.device))
        self.optimizer.step(self._rate_factor(), divisor, skip, is_first=self.progress.step == 1)
        self.running_stats.settle(skip)
        self.policy.after_step()
        if self.ema is not None:
            self.ema.update(self.progress.step)
        self.meter.add({"grad_norm": norm})

    @property
    def lr(self) -> float:
        """The rate of the latest update."""
        return (self.config.optimizer.lr or 0.0) * self._rate_factor()

    def state(self) -> dict[str, Tensor]:
        """All the tensors but the weights that a resume needs."""
        parts = {"optimizer": self.optimizer.state, "guard": self.guard.state}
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
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
