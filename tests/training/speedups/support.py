"""Variants with the faults that a compiler or a graph might have, and a CPU on which auto holds trials."""

import contextlib
import ctypes
import os
import time
from dataclasses import dataclass
from unittest import mock

import torch

import paceline
from benchmarks.gpu.tape import graphs_on
from examples.flow_policy import FlowMLP, FlowMLPConfig
from paceline.training.speedups import choice, variants
from paceline.training.speedups.variants import COMPILE, GRAPHS, Variant
from paceline.training.step import TrainStep

PATCHES = contextlib.ExitStack()
"""What the variants have changed in this process."""


def _before_update(train_step, fault):
    gradients = {name: each.grad for name, each in train_step.optimizer.parameters.items()}
    match fault:
        case "crash":
            ctypes.string_at(0)
        case "hang":
            ctypes.PyDLL(None).sleep(3600)
        case "memory":
            torch.empty(2**60, dtype=torch.uint8)
        case "raise":
            raise RuntimeError("no kernel image is available")
        case "nan":
            next(iter(gradients.values())).mul_(torch.nan)
        case "one gradient":
            gradients["latent_in.bias"].zero_()
        case float():
            for gradient in filter(torch.is_tensor, gradients.values()):
                gradient.mul_(fault)


@dataclass(frozen=True)
class Faulty(Variant):
    switches: frozenset = frozenset({COMPILE})
    saving: float = 1e6
    fault: object = None
    rank: str | None = None
    """The one rank that has the fault."""

    def apply(self, config):
        from paceline.training.speedups.probe import ProbedStep

        if self.rank not in (None, os.environ.get("RANK")):
            return
        update, forward, seen = ProbedStep._update, TrainStep._forward, []

        def faulty_update(train_step, pace):
            _before_update(train_step, self.fault)
            return update(train_step, pace._replace(rate_factor=0.0) if self.fault == "no update" else pace)

        def faulty_forward(train_step, loader, micro):
            seen.append(micro)
            if self.fault == "same masks":
                torch.manual_seed(0)
            return forward(train_step, loader, seen[0] if self.fault == "stale batch" else micro)

        PATCHES.enter_context(mock.patch.object(ProbedStep, "_update", faulty_update))
        PATCHES.enter_context(mock.patch.object(TrainStep, "_forward", faulty_forward))


@dataclass(frozen=True)
class Taped(Variant):
    """CUDA graphs as a CPU can act them out."""

    switches: frozenset = frozenset({GRAPHS})
    saving: float = 1e6

    def apply(self, config):
        PATCHES.enter_context(graphs_on(torch.device("cpu")))
        super().apply(config)


class _Sluggish(FlowMLP):
    def forward(self, batch, draws):
        time.sleep(0.1)  # which a replay skips, as it does the launches
        return super().forward(batch, draws)


@dataclass
class SluggishConfig(FlowMLPConfig):
    capabilities = paceline.Capabilities(static_step=True, seeded_by_draws=True)
    width: int = 8

    def optimizer_preset(self):
        return paceline.OptimizerConfig(type="adamw", lr=2**-10)  # exact in float32

    def build(self):
        return _Sluggish(self)


@contextlib.contextmanager
def trials_of(*tried, fewest_steps=1, limit_s=None, steps_left=None):
    """With `steps_left`, auto decides as if the run had that many."""
    decide = choice._decide
    with (
        mock.patch.object(variants, "VARIANTS", tried),
        mock.patch.multiple(
            choice,
            times_may_decide=lambda context: True,
            open_switches=lambda context: variants.open_switches(context) | {GRAPHS},
            FEWEST_STEPS=fewest_steps,
            FEWEST_LARGE_STEPS=fewest_steps,
            _decide=lambda context, resume, left: decide(context, resume, steps_left or left),
            limit_for=limit_s or choice.limit_for,
        ),
        PATCHES,
    ):
        yield
