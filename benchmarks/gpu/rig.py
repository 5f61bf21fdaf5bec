"""The trainer's own model, loader, step and predictor, without the run folder and console that surround them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.cases import Case
from paceline.config.dataset import DatasetConfig
from paceline.config.parallel import AcceleratorConfig
from paceline.config.train import TrainConfig
from paceline.data.cache.folder import Cache
from paceline.data.interface import Samples
from paceline.device.precision import resolve_precision
from paceline.distributed.layout import resolve_layout
from paceline.distributed.world import World
from paceline.inference.predictor import PolicyPredictor
from paceline.launch.accelerate import LauncherSettings
from paceline.optim.presets import resolve_optimization
from paceline.policies.processor import Processor
from paceline.rng import draw
from paceline.training.batch_loader import BatchLoader
from paceline.training.frozen_cache import open_frozen_cache
from paceline.training.plan import Plan, Progress, resolve_batching
from paceline.training.setup.model import build_model
from paceline.training.step import TrainStep

PREDICTED_AT_ONCE = 8


@dataclass
class Rig:
    train_step: TrainStep
    loader: BatchLoader
    samples: Samples
    processor: Processor

    def step(self) -> None:
        self.train_step.run(self.loader)

    def predictor(self) -> PolicyPredictor:
        train_step = self.train_step
        device, autocast = train_step.world.device, train_step.precision.autocast
        return PolicyPredictor(train_step.policy, self.processor, device, autocast, train_step.layout.graphs)

    def observations(self, seed: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A batch to predict from, on the host, and its draws."""
        indices = np.random.default_rng(seed).integers(len(self.samples), size=PREDICTED_AT_ONCE)
        draws = draw(self.train_step.policy.predict_draws(), seed=seed, step=0, first=0, count=len(indices))
        return self.processor.on_host(self.samples.gather(indices)), draws


def _open_unshared(cache: Cache, name: str, size: int, build: object = None) -> BinaryIO:
    """An empty entry, without the lock that a shared cache folder needs filelock for."""
    cache.folder.mkdir(exist_ok=True)
    entry = (cache.folder / name).open("w+b")
    entry.truncate(size)
    return entry


@contextlib.contextmanager
def open_rig(
    case: Case, world: World, scratch: Path, accelerator: AcceleratorConfig, **settings: Any
) -> Iterator[Rig]:
    """`settings` are fields of `TrainConfig`."""
    dataset = case.dataset()
    defaults = {"batch_size": case.batch, "prefetch_factor": 1, "dataset": DatasetConfig()}
    config = TrainConfig(case.policy(dataset, scratch), accelerator=accelerator, **defaults | settings)
    optimizer, scheduler = resolve_optimization(config)
    cached_here = replace(config.dataset, cache_dir=str(scratch / "cache"))
    config = replace(config, optimizer=optimizer, scheduler=scheduler, dataset=cached_here)
    layout = resolve_layout(config, LauncherSettings(), world.size)
    precision = resolve_precision(accelerator.mixed_precision, config.policy, None, world.device)
    samples, progress = dataset.samples(config.policy.windows()), Progress()
    plan = Plan(config, resolve_batching(config, world.size, None), len(samples), progress)
    processor = config.policy.build_processor(dataset.stats)
    # A host would take most of a minute to draw pi0's weights.
    with contextlib.nullcontext() if case.tiny else torch.device(world.device):
        policy, model = build_model(config, None, layout, precision, world)
    train_step = TrainStep(config, policy, model, layout, precision, plan, progress, world)
    with contextlib.ExitStack() as stack:
        with mock.patch.object(Cache, "open", _open_unshared):
            frozen, _ = open_frozen_cache(config, dataset, samples, policy, processor, precision)
        if frozen is not None:
            stack.callback(frozen.close)
        loader = BatchLoader(config, samples, policy, processor, plan, progress, world, frozen)
        stack.callback(loader.close)
        yield Rig(train_step, loader, samples, processor)
