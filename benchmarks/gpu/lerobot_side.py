"""LeRobot's own policy, processors, fused optimizer and update, on batches that lie ready in pinned memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import draccus
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.scripts.lerobot_train import update_policy
from lerobot.utils.logging_utils import AverageMeter, MetricsTracker

from benchmarks.gpu import null_gpu
from benchmarks.gpu.cases import EPOCH_STEPS, Case
from benchmarks.gpu.rig import PREDICTED_AT_ONCE
from paceline.compat.policy_config import write_policy_fields
from paceline.device.transfer import pinned
from paceline.features import ACTION

_WARM_UP_STEPS = 6


def measure_lerobot(
    case: Case,
    precision: str,
    compiles: bool,
    device: torch.device,
    scratch: Path,
    seconds_each: Callable[..., float],
) -> Iterator[dict[str, float]]:
    # PyTorch's default, which Paceline alone turns off. The null GPU lacks cuDNN's attention.
    torch.backends.cuda.enable_cudnn_sdp(not null_gpu.is_loaded())
    dataset = case.dataset()
    ours = case.policy(dataset, scratch)
    # This mode has its CUDA graphs. max-autotune, SmolVLA's own, would tune for longer than the benchmark may run.
    compiled = {"compile_model": True, "compile_mode": "reduce-overhead"} if compiles else {}
    config = draccus.decode(PreTrainedConfig, write_policy_fields(ours) | {"device": device.type} | compiled)
    # Not for Diffusion, whose noise schedule would land on the GPU too, and be read back in every step.
    with torch.device(device) if ours.large else contextlib.nullcontext():
        policy = get_policy_class(case.kind)(config).to(device)
    stats = {
        key: {name: torch.tensor(value) for name, value in each.items()}
        for key, each in dataset.stats.items()
    }
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=stats)
    AcceleratorState._reset_state(reset_partial_state=True)  # or a process keeps its first precision
    accelerator = Accelerator(
        mixed_precision=precision, cpu=device.type == "cpu", step_scheduler_with_optimizer=False
    )
    preset, schedule = config.get_optimizer_preset(), config.get_scheduler_preset()
    preset.fused = True
    optimizer = preset.build(policy.get_optim_params())
    scheduler = schedule and schedule.build(optimizer, 100_000)
    policy, optimizer, scheduler = accelerator.prepare(policy, optimizer, scheduler)
    samples = dataset.samples(ours.windows())

    def loaded(first: int, count: int) -> dict[str, Any]:
        batch = samples.gather(np.arange(first, first + count) % len(samples))
        batch |= {key: batch[key].contiguous() for key in ours.cameras}
        return pinned(batch, device) if device.type == "cuda" else batch

    def prepared(batch: dict[str, Any]) -> dict[str, Any]:
        images = {key: batch[key].to(device, non_blocking=True) / 255 for key in ours.cameras}
        return preprocess(batch | images)

    observations = {key: value for key, value in loaded(0, PREDICTED_AT_ONCE).items() if ACTION not in key}

    @torch.no_grad()
    def predict() -> torch.Tensor:
        batch = {key: value for key, value in prepared(observations).items() if key != ACTION}
        with accelerator.autocast():
            return postprocess(policy.predict_action_chunk(batch))

    if not compiles:  # compiling once more would double the wait
        policy.eval()
        predict()
        yield {"predict_s": seconds_each(predict, 1, device)}

    batches = itertools.cycle([loaded(step * case.batch, case.batch) for step in range(EPOCH_STEPS)])
    meters = {name: AverageMeter(name) for name in ("loss", "grad_norm", "lr", "update_s")}
    tracker = MetricsTracker(case.batch, len(samples), 1, meters)

    def step() -> None:
        batch = prepared(next(batches))
        update_policy(tracker, policy, batch, optimizer, preset.grad_clip_norm, accelerator, scheduler)

    for _ in range(_WARM_UP_STEPS):
        step()
    yield {"step_s": seconds_each(step, case.steps, device)}
