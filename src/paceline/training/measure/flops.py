"""Model FLOPs utilization: the policy's arithmetic, against the most that the device can do."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.config.train import TrainConfig
from paceline.device.precision import Precision
from paceline.training.batch_loader import BatchLoader
from paceline.training.setup.model import build_trainable
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)

# Dense bf16 TFLOP/s by a part of the name; TF32 has half of it. The first match applies.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def arithmetic(train_step: TrainStep, loader: BatchLoader) -> tuple[float, float] | None:
    """The FLOPs of a sample and one rank's peak TFLOP/s, where both can be known."""
    peak = _peak_tflops(train_step.config, train_step.world.device, train_step.precision)
    expected = RuntimeError if train_step.config.policy.builtin else Exception
    try:
        return (_flops_per_sample(train_step, loader), peak) if peak else None
    except expected as error:
        logger.warning("MFU is left out, since the policy doesn't run on meta tensors: %s", error)
        return None


def _peak_tflops(config: TrainConfig, device: torch.device, precision: Precision) -> float | None:
    if config.profiler.peak_tflops is not None or device.type != "cuda":
        return config.profiler.peak_tflops
    name = torch.cuda.get_device_name(device)
    peak = next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)
    return peak and peak / (2 if precision.name == "no" else 1)


def _flops_per_sample(train_step: TrainStep, loader: BatchLoader) -> float:
    """Forward and backward, counted on meta tensors: the run is untouched, and recomputation isn't counted."""
    from torch.utils.flop_counter import FlopCounterMode

    on_meta = partial(torch.empty_like, device="meta")
    micro = loader.example()
    batch = loader.inputs(micro)
    policy = build_trainable(train_step.config, train_step.precision, meta=True).to("meta", torch.float32)
    inputs: dict[str, Any] = {
        key: on_meta(value) if isinstance(value, Tensor) else value for key, value in batch.items()
    }
    draws = {key: on_meta(value) for key, value in micro.draws.items()}
    with FlopCounterMode(display=False) as counter:
        outputs = policy(inputs, draws)
        torch.stack([outputs[name] for name in policy.loss_terms()]).sum().backward()
    return counter.get_total_flops() / train_step.plan.batching.size
