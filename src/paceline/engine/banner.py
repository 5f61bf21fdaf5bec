"""What a run says about itself before its first step."""

from pathlib import Path

import torch
from torch import nn

from paceline.config.codec import encode
from paceline.data.dataset import Dataset
from paceline.data.samples import Samples
from paceline.engine.trainer import Trainer


def banner(
    trainer: Trainer, dataset: Dataset, samples: Samples, cache: str, folder: Path, mapped: str | None
) -> str:
    config, world, plan = trainer.config, trainer.world, trainer.plan
    total = sum(parameter.numel() for parameter in trainer.policy.parameters())
    trainable = sum(parameter.numel() for parameter in trainer.optimizer.parameters.values())
    start = f"from {config.policy.pretrained_path}" if config.policy.pretrained_path else "new"
    held_out = f", and {dataset.held_out.num_episodes} held out" if dataset.held_out else ""
    epochs = (trainer.progress.samples + (plan.steps - trainer.progress.step) * plan.batching.total) / len(
        samples
    )
    rows = {
        "policy": f"{config.policy.type} ({start}), {total:,} parameters, {trainable:,} trainable",
        "data": f"{dataset.num_episodes} episodes{held_out}; {dataset.num_frames:,} frames at {dataset.fps:g} fps",
        "cache": cache,
        "devices": f"{world.size} × {_device(world.device)}"
        + (f", started by {world.placement.launcher}" if world.placement.launcher else ""),
        "layout": f"{trainer.layout}" + (f" ({mapped})" if mapped else ""),
        "precision": str(trainer.precision),
        "batch": str(plan.batching),
        "length": f"{plan.steps:,} steps, {epochs:.2f} epochs of {len(samples):,} samples",
        "optimizer": _settings(config.optimizer) + ("; EMA" if config.ema.enable else ""),
        "schedule": _settings(config.scheduler),
        "topology": _exceptions(trainer),
        "output": str(folder),
    }
    return "\n".join(f"{name:<10} {text}" for name, text in rows.items())


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU with {threads} thread{'s' * (threads > 1)}"


def _settings(section: object) -> str:
    values = encode(section)
    kind = values.pop("type")
    return ", ".join([kind, *(f"{name} {value}" for name, value in values.items() if value)])


def _exceptions(trainer: Trainer) -> str:
    drops = getattr(trainer.config.policy, "dropout", 0) or any(
        isinstance(module, nn.Dropout) and module.p for module in trainer.policy.modules()
    )
    causes = {"dropout masks": drops, "live BatchNorm statistics": trainer.running_stats.live}
    if found := " and ".join(cause for cause, applies in causes.items() if applies):
        return f"the same run on any number of ranks, but for {found}"
    return "the same run on any number of ranks"
