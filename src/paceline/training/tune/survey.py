"""What `tune` learns of the machine and the run before any trial."""

import platform
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.training.context import RunContext
from paceline.training.measure.footprint import estimate_footprint
from paceline.training.measure.memory import check_state_fits, remedies
from paceline.training.plan import Batching, Plan, Progress
from paceline.training.setup.starting_point import fetch_weights, first_processor
from paceline.training.speedups import verdicts
from paceline.training.speedups.trial import Trial, opened
from paceline.training.speedups.variants import open_switches


@dataclass(frozen=True)
class Survey:
    machine: dict[str, Any]
    run: dict[str, Any]
    is_gpu: bool
    batching: Batching
    epoch_steps: float
    precisions: list[str]
    """The run's own comes first."""
    is_precision_open: bool
    switches: set[str]
    key: str | None
    sample_gb: float | None
    """An estimate of what one more sample in the batch takes."""
    remedies: str
    """For a lack of memory that a smaller batch doesn't mend."""


def take_survey(trial: Trial) -> Survey:
    with opened(trial) as context:
        config, device, own = context.config, context.world.device, context.precision.name
        check_state_fits(context)
        fetch_weights(config, None, context.world)
        precisions = ["no", "bf16"]
        if device.type == "cuda":
            precisions = ["no", *["bf16"] * torch.cuda.is_bf16_supported(including_emulation=False), "fp16"]
        machine = {"device": verdicts.describe_device(device), "ranks": context.world.size}
        machine |= {"cores_per_rank": context.world.cores, "system": platform.platform()}
        return Survey(
            machine=machine | {"python": platform.python_version()} | verdicts.versions(),
            run={
                "policy": config.policy.display_name,
                "features": {name: list(feature.shape) for name, feature in config.policy.features.items()},
                "layout": str(context.layout),
                "batch": str(context.batching),
                "steps": Plan(config, context.batching, len(context.samples), Progress()).steps,
            },
            is_gpu=device.type == "cuda",
            batching=context.batching,
            epoch_steps=len(context.samples) / context.batching.total,
            precisions=[own, *(name for name in precisions if name != own)],
            is_precision_open=context.precision.origin == "the default",
            switches=open_switches(context),
            key=verdicts.cache_key(trial.config, context),
            sample_gb=None if device.type == "cuda" else _sample_gb(context),
            remedies=remedies(context, only_state=True),
        )


def _sample_gb(context: RunContext) -> float | None:
    config = context.config
    processor = first_processor(config, context.dataset, None, context.world)
    processor.expect(context.dataset.tasks)
    raw = processor.on_host(context.samples.gather(np.zeros(1, np.int64)))
    loaded = sum(value.nbytes for value in raw.values() if isinstance(value, torch.Tensor))
    try:
        activations = estimate_footprint(context, processor(raw)).on_device["activations"]
    except Exception:
        if config.policy.builtin:
            raise
        return None
    waiting = config.num_workers * config.prefetch_factor + context.batching.accumulation + 1
    return (activations / context.batching.size + waiting * loaded) / 1e9
