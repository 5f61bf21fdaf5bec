"""`--dry_run`: check a run, fetch what it needs and estimate its memory, without training or writing it."""

import contextlib
import logging
from pathlib import Path

import numpy as np
import torch

from paceline.config.train import TrainConfig
from paceline.engine.banner import describe_data, describe_policy, table
from paceline.engine.footprint import estimate_footprint
from paceline.engine.given import Given
from paceline.engine.model import build_trainable
from paceline.engine.plan import Plan
from paceline.engine.profiler import check_profiler
from paceline.engine.resume import find_resume, progress_at
from paceline.engine.run_folder import refuse_foreign
from paceline.engine.setup import Setup, set_up
from paceline.engine.starting_point import first_processor, first_weights
from paceline.engine.world import join_world
from paceline.features import Batch
from paceline.policies.flow.processor import PromptProcessor
from paceline.wording import counted

logger = logging.getLogger(__name__)


def dry_run(config: TrainConfig, given: Given, folder: Path) -> None:
    """--nproc starts no ranks here. It is the number to plan for, on any number of machines."""
    # A cluster's login node, where the downloads happen, has no GPU.
    device = config.policy.device if torch.cuda.is_available() else "cpu"
    with join_world(device, config.parallelism.timeout_s) as world, contextlib.ExitStack() as stack:
        setup = set_up(config, given, folder, world, stack, ranks=max(config.nproc, world.size))
        with world.patient():
            logger.info(_examine(setup))


def _examine(setup: Setup) -> str:
    config, dataset = setup.config, setup.dataset
    refuse_foreign(setup.folder)
    resume = find_resume(
        setup.checkpoints, config, setup.batching, dataset.fingerprint, setup.corrections, dry=True
    )
    progress = progress_at(resume)
    plan = Plan(config, setup.batching, len(setup.samples), progress)
    check_profiler(config.profiler, plan.steps)
    processor = first_processor(config, dataset, resume, setup.world)
    if isinstance(processor, PromptProcessor):
        processor.expect(dataset.tasks)
    policy = build_trainable(config, setup.precision, meta=config.policy.large)
    if (weights := first_weights(config, resume)) is None:
        policy.load_backbones()
    else:
        weights(policy)  # which checks names and shapes

    batch = processor(processor.on_host(setup.samples.gather(np.zeros(1, np.int64))))
    rows = {
        "policy": describe_policy(setup, policy),
        "data": describe_data(setup),
        "layout": str(setup.layout),
        "precision": f"{setup.precision}, judged on this machine's {setup.world.device.type.upper()}",
        "batch": str(setup.batching),
        "length": counted(plan.steps, "step"),
        "output": f"{setup.folder}, " + (f"resuming from step {progress.step}" if resume else "a new run"),
        "memory": _memory(setup, batch),
    }
    return (
        f"{table(rows)}\nThe run is ready, and what it downloads is now cached. Nothing was trained or saved."
    )


def _memory(setup: Setup, batch: Batch) -> str:
    config = setup.config
    try:
        footprint = estimate_footprint(config, batch, setup.batching.size, setup.layout, setup.precision)
    except Exception as error:
        if not config.policy.foreign:
            raise
        return f"unknown, since the model doesn't run on tensors without values ({type(error).__name__})"
    lines = [f"about {_gb(sum(footprint.on_device.values()))} on each rank, and what CUDA itself takes"]
    lines += [f"{_gb(size):>21}  {part}" for part, size in footprint.on_device.items() if size]
    if footprint.offloaded:
        lines.append(f"{_gb(footprint.offloaded):>21}  more in the host's memory")
    if config.save_checkpoint:
        lines.append(f"{_gb(footprint.checkpoint):>21}  more in the memory of rank 0's host, while it saves")
    return "\n".join(lines)


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
