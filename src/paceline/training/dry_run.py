"""`--dry_run`: check a run, fetch what it needs and estimate its memory, without training or writing it."""

import contextlib
import logging
from pathlib import Path

import numpy as np

from paceline.checkpoint.run_folder import refuse_foreign
from paceline.config.train import TrainConfig
from paceline.data.transforms.augment import Augmenter
from paceline.data.transforms.state_noise import StateNoise
from paceline.device.selection import default_device
from paceline.distributed.world import join_world
from paceline.features import Batch
from paceline.formatting import counted
from paceline.training.context import RunContext
from paceline.training.measure.banner import describe_policy, table
from paceline.training.measure.footprint import estimate_footprint
from paceline.training.measure.memory import gpu_gb, remedies
from paceline.training.measure.profiler import check_profiler
from paceline.training.plan import Plan
from paceline.training.resume import find_resume, progress_at
from paceline.training.setup.model import build_trainable
from paceline.training.setup.starting_point import first_processor, first_weights
from paceline.training.setup.user_inputs import UserInputs

logger = logging.getLogger(__name__)

_COMMON_GPU_GB = 48
"""To judge by on a machine that has none."""


def dry_run(config: TrainConfig, inputs: UserInputs, folder: Path) -> None:
    """--nproc starts no ranks here. It is the number to plan for, on any number of machines."""
    # A cluster's login node, where the downloads happen, has no GPU.
    device = config.policy.device if default_device(config.nproc) != "cpu" else "cpu"
    with join_world(device, config.parallelism.timeout_s) as world, contextlib.ExitStack() as stack:
        context = RunContext(config, inputs, folder, world, stack, ranks=max(config.nproc, world.size))
        with world.patient():
            logger.info(_examine(context))


def _examine(context: RunContext) -> str:
    config, dataset = context.config, context.dataset
    refuse_foreign(context.folder)
    resume = find_resume(context, dry=True)
    progress = progress_at(resume)
    plan = Plan(config, context.batching, len(context.samples), progress)
    check_profiler(config.profiler, plan.steps)
    processor = first_processor(config, dataset, resume, context.world)
    processor.expect(dataset.tasks)
    # These refuse what the run's loader would.
    Augmenter(config.dataset.image_transforms, config.policy.cameras)
    StateNoise(config.dataset.state_noise, config.policy.input_features, processor.stats)
    policy = build_trainable(config, context.precision, meta=config.policy.large)
    if (weights := first_weights(config, resume)) is None:
        policy.load_backbones()
    else:
        weights(policy)  # which checks names and shapes

    batch = processor(processor.on_host(context.samples.gather(np.zeros(1, np.int64))))
    memory, shortage = _memory(context, batch)
    rows = {
        "policy": describe_policy(context, policy),
        "data": dataset.describe(),
        "layout": str(context.layout),
        "precision": f"{context.precision}, judged on this machine's {context.world.device.type.upper()}",
        "batch": str(context.batching),
        "length": counted(plan.steps, "step"),
        "output": f"{context.folder}, " + (f"resuming from step {progress.step}" if resume else "a new run"),
        "memory": memory,
    }
    verdict = shortage or "The run is ready."
    return f"{table(rows)}\n{verdict}\nWhat it downloads is now cached. Nothing was trained or saved."


def _memory(context: RunContext, batch: Batch) -> tuple[str, str]:
    """The estimate, and what to do if it is too much."""
    config = context.config
    try:
        footprint = estimate_footprint(context, batch)
    except Exception as error:
        if config.policy.builtin:
            raise
        return f"unknown, since the model doesn't run on tensors without values ({type(error).__name__})", ""
    total = sum(footprint.on_device.values())
    lines = [f"about {_gb(total)} on each rank, and what CUDA itself takes"]
    lines += [f"{_gb(size):>21}  {part}" for part, size in footprint.on_device.items() if size]
    if footprint.offloaded:
        lines.append(f"{_gb(footprint.offloaded):>21}  more in the host's memory")
    if config.save_checkpoint:
        lines.append(f"{_gb(footprint.checkpoint):>21}  more in the memory of rank 0's host, while it saves")
    room_gb = gpu_gb(context.world.device) or _COMMON_GPU_GB
    shortage = f"The run is unlikely to fit a GPU of {room_gb:.0f} GB. {remedies(context)}"
    return "\n".join(lines), shortage if total / 1e9 > room_gb else ""


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
