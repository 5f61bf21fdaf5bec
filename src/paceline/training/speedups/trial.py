"""One variant's trial: the run's real model, data, step and layout, in processes of their own. It writes nothing."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from paceline.config.parallel import ProfilerConfig
from paceline.config.tracking import TensorBoardConfig, TrackioConfig, WandbConfig
from paceline.config.train import TrainConfig, ValidationConfig
from paceline.device.cuda_graphs import WARM_UP_CALLS
from paceline.distributed.world import join_world
from paceline.training.context import RunContext
from paceline.training.setup.starting_point import Resume
from paceline.training.setup.user_inputs import UserInputs
from paceline.training.speedups.isolation import Status
from paceline.training.speedups.variants import GRAPHS, PLAIN, Variant


@dataclass(frozen=True)
class Trial:
    config: TrainConfig
    inputs: UserInputs
    folder: Path
    resume: Resume | None = None
    variant: Variant = PLAIN
    settling: int = 1
    """The steps before any is read. All the trials that are compared take as many, so that their optimizers agree."""
    feeds_from: int | None = None
    """Also time the steps with the run's loader, from this place in the data. Otherwise two batches are reused."""
    batch_size: int | None = None
    """Only see whether this many samples fit, by repeating the run's."""


@dataclass(frozen=True)
class Result:
    """The same on all ranks."""

    status: Status
    detail: str = ""
    trial_s: float = 0.0
    step_s: float = 0.0
    warm_up_s: float = 0.0
    peak_gb: float = 0.0
    capacity_gb: float = 0.0
    difference: float = 0.0
    """Of its gradients from the plain path's, relative to those."""
    first_step_s: float = 0.0
    """With the loader, in the first epoch. The next one is the part of it spent waiting for data."""
    first_wait_s: float = 0.0
    later_step_s: float = 0.0
    """The same for samples that have been loaded before, and so may be cached."""
    later_wait_s: float = 0.0

    def run_s(self, steps: int) -> float:
        return self.warm_up_s + steps * self.step_s

    def __str__(self) -> str:
        return f"{self.status} ({self.detail})" if self.detail else self.status


def settling_steps(config: TrainConfig, variants: list[Variant]) -> int:
    """A graph skips the first step, warms up, and is recorded."""
    graphs = config.accelerator.cuda_graphs or any(GRAPHS in variant.switches for variant in variants)
    return WARM_UP_CALLS + 2 if graphs else 1


def silenced(config: TrainConfig) -> TrainConfig:
    """A copy that tells no tracker, uploads nothing and starts no simulator."""
    policy = copy.copy(config.policy)
    policy.push_to_hub = False
    return replace(
        config,
        policy=policy,
        accelerator=copy.deepcopy(config.accelerator),
        trackio=TrackioConfig(),
        wandb=WandbConfig(),
        tensorboard=TensorBoardConfig(),
        profiler=ProfilerConfig(),
        validation=ValidationConfig(),
        env_eval_freq=0,
        resume=False,
    )


def predicts_in_run(config: TrainConfig, context: RunContext) -> bool:
    return context.dataset.held_out is not None or (config.env is not None and config.env_eval_freq > 0)


@contextlib.contextmanager
def opened(trial: Trial) -> Iterator[RunContext]:
    """In a trial's process. The caller keeps the deadline, so the ranks are patient throughout."""
    config = silenced(trial.config)
    # fp16 searches for its scale by skipping steps, for which a trial is too short.
    scaler = config.accelerator.grad_scaler
    scaler.init_scale = min(scaler.init_scale, 64.0)
    trial.variant.apply(config)
    with join_world(config.policy.device) as world, world.patient(), contextlib.ExitStack() as stack:
        yield RunContext(config, trial.inputs, trial.folder, world, stack, world.size)
