"""`--dry_run`: check a run, fetch what it needs and estimate its memory, without training or writing it."""

import contextlib
import logging
from pathlib import Path

import numpy as np
import torch

from paceline.config.train import TrainConfig
from paceline.engine.assemble import Run
from paceline.engine.footprint import estimate_footprint
from paceline.engine.model import build_trainable
from paceline.engine.plan import Plan, Progress
from paceline.engine.resume import find_resume
from paceline.engine.run_folder import refuse_foreign
from paceline.engine.starting_point import first_statistics, first_weights
from paceline.engine.world import World, join_world
from paceline.policies.flow.processor import PromptProcessor

logger = logging.getLogger(__name__)


def dry_run(config: TrainConfig, folder: Path) -> None:
    """--nproc starts no ranks here. It is the number to plan for, on any number of machines."""
    # A cluster's login node, where the downloads happen, has no GPU.
    device = config.policy.device if torch.cuda.is_available() else "cpu"
    with join_world(device, config.parallelism.timeout_s) as world, contextlib.ExitStack() as stack:
        run = Run(config, folder, world, stack, ranks=max(config.nproc, world.size))
        with world.patient():
            logger.info(_examine(run, world))


def _examine(run: Run, world: World) -> str:
    config, dataset = run.config, run.dataset
    refuse_foreign(run.folder)
    resume = find_resume(run.checkpoints, config, run.batching, dataset.fingerprint, dry=True)
    progress = Progress(resume.saved.step, resume.saved.samples) if resume else Progress()
    plan = Plan(config, run.batching, len(run.samples), progress)
    processor = config.policy.build_processor(first_statistics(config, dataset, resume))
    if isinstance(processor, PromptProcessor):
        processor.expect(dataset.tasks)
    policy = build_trainable(config, run.precision, meta=config.policy.large)
    if (weights := first_weights(config, resume)) is None:
        policy.load_backbones()
    else:
        weights(policy)  # which checks names and shapes

    batch = processor(processor.on_host(run.samples.gather(np.zeros(1, np.int64))))
    footprint = estimate_footprint(config, batch, run.batching.size, run.layout, run.precision)
    total = sum(weight.numel() for weight in policy.parameters())
    trainable = sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)
    rows = {
        "policy": f"{config.policy.type}, {total:,} parameters, {trainable:,} trainable",
        "data": f"{dataset.num_episodes} episodes; {dataset.num_frames:,} frames at {dataset.fps:g} fps",
        "layout": str(run.layout),
        "precision": f"{run.precision}, judged on this machine's {world.device.type.upper()}",
        "batch": str(run.batching),
        "length": f"{plan.steps:,} steps",
        "output": f"{run.folder}, " + (f"resuming from step {progress.step}" if resume else "a new run"),
        "memory": f"about {_gb(sum(footprint.on_device.values()))} on each rank, and what CUDA itself takes",
    }
    lines = [f"{name:<10} {text}" for name, text in rows.items()]
    lines += [f"{_gb(size):>21}  {part}" for part, size in footprint.on_device.items() if size]
    if footprint.offloaded:
        lines.append(f"{_gb(footprint.offloaded):>21}  more in the host's memory")
    if config.save_checkpoint:
        lines.append(f"{_gb(footprint.checkpoint):>21}  more in the memory of rank 0's host, while it saves")
    lines.append("The run is ready, and what it downloads is now cached. Nothing was trained or saved.")
    return "\n".join(lines)


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
