"""What a run says about itself before its first step."""

import torch
from torch import nn

from paceline.config.serialization import encode
from paceline.formatting import counted
from paceline.policies.interface import Policy
from paceline.training.context import RunContext
from paceline.training.step import TrainStep


def banner(context: RunContext, train_step: TrainStep, cache: str) -> str:
    config, world, plan, progress = train_step.config, train_step.world, train_step.plan, train_step.progress
    samples, mapped = context.samples, context.launcher.note
    epochs = (progress.samples + (plan.steps - progress.step) * plan.batching.total) / len(samples)
    rows = {
        "policy": describe_policy(context, train_step.policy),
        "data": context.dataset.describe(),
        "cache": cache,
        "devices": f"{world.size} × {_device(world.device)}"
        + (f", started by {world.placement.launcher}" if world.placement.launcher else ""),
        "layout": f"{train_step.layout}" + (f" ({mapped})" if mapped else ""),
        "speed-ups": context.speedups_note,
        "precision": str(train_step.precision),
        "batch": str(plan.batching),
        "length": f"{counted(plan.steps, 'step')}, {epochs:.2f} epochs of {len(samples):,} samples",
        "optimizer": _settings(config.optimizer) + ("; EMA" if config.ema.enable else ""),
        "schedule": _settings(config.scheduler),
        "topology": _exceptions(train_step),
        **config.policy.caveats,
        "output": str(context.folder),
    }
    return table(rows)


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<10} {text}" for name, text in rows.items())


def describe_policy(context: RunContext, policy: Policy) -> str:
    config = context.config.policy
    start = f"from {config.pretrained_path}" if config.pretrained_path else "new"
    total = sum(parameter.numel() for parameter in policy.parameters())
    trainable = sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad)
    return f"{config.display_name} ({start}), {total:,} parameters, {trainable:,} trainable"


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (mps, untested)"
    return f"CPU with {counted(torch.get_num_threads(), 'thread')}"


def _settings(section: object) -> str:
    values = encode(section)
    kind = values.pop("type")
    return ", ".join([kind, *(f"{name} {value}" for name, value in values.items() if value)])


def _exceptions(train_step: TrainStep) -> str:
    drops = getattr(train_step.config.policy, "dropout", 0) or any(
        isinstance(module, nn.Dropout) and module.p for module in train_step.policy.modules()
    )
    capabilities = train_step.config.policy.capabilities
    causes = {"dropout masks": drops, "live BatchNorm statistics": train_step.running_stats.live}
    causes["any random numbers that the model draws itself"] = not capabilities.seeded_by_draws
    if found := " and ".join(cause for cause, applies in causes.items() if applies):
        return f"the same run on any number of ranks, but for {found}"
    return "the same run on any number of ranks"
