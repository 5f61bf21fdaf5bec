"""Optimizer and schedule: the user's flags, over the policy's preset, over each type's defaults."""

from dataclasses import asdict
from typing import Any

from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError

_ANY_OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.0, "grad_clip_norm": 10.0, "lr_by_name": {}, "freeze": []}
_ADAM = _ANY_OPTIMIZER | {"betas": (0.9, 0.999), "eps": 1e-8}

# The fields that each type has, with their defaults. None has no default.
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": _ADAM | {"moment_dtype": None},
    "adamw": _ADAM | {"weight_decay": 1e-2, "moment_dtype": None},
    "sgd": _ANY_OPTIMIZER | {"momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "muon": _ADAM | {"weight_decay": 1e-2, "momentum": 0.95, "nesterov": True, "include_convolutions": None},
}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "constant": {},
    "constant_with_warmup": {"num_warmup_steps": 1000},
    "cosine_annealing_with_warmup": {"num_warmup_steps": 0},
    "cosine_decay_with_warmup": dict.fromkeys(("num_warmup_steps", "num_decay_steps", "peak_lr", "decay_lr")),
    "diffuser": {"name": "cosine", "num_warmup_steps": 0},
    "vqbet": {"num_warmup_steps": None, "num_vqvae_training_steps": None, "num_cycles": 0.5},
    "warmup_stable_decay": dict.fromkeys(("num_warmup_steps", "num_decay_steps", "num_stable_steps"))
    | {"warmup_type": "linear", "decay_type": "cosine", "min_lr_ratio": 0.0, "num_cycles": 0.5},
    "frozen_warmup_constant": {"num_warmup_steps": 2000, "freeze_steps": 1000}
    | {"decay_steps": 0, "cooldown_steps": 0},
}
_OPTIONAL = ("num_stable_steps", "include_convolutions", "moment_dtype")
# bfloat16 rounds away a change of under 0.4%, so a moment that decays as slowly would never shrink.
_LARGEST_BF16_BETA = 0.98


def resolve_optimization(
    config: TrainConfig, launcher_clip: float | None = None
) -> tuple[OptimizerConfig, SchedulerConfig]:
    """Both with a value in every field that their type has."""
    optimizer, scheduler = _given(config.optimizer), _given(config.scheduler)
    optimizer_preset: dict[str, Any] = {"type": "adamw"}
    scheduler_preset: dict[str, Any] = {"type": "constant"}
    if config.use_policy_training_preset:
        optimizer_preset = _given(config.policy.optimizer_preset())
        scheduler_preset = _given(config.policy.scheduler_preset())
    if launcher_clip is not None:
        optimizer.setdefault("grad_clip_norm", launcher_clip)
    peak = optimizer.get("lr", scheduler.get("peak_lr", optimizer_preset.get("lr")))
    rates = optimizer_preset.get("lr_by_name", {})
    optimizer_preset["lr_by_name"] = {pattern: rate for pattern, rate in rates.items() if rate != peak}
    if "lr_by_name" in optimizer:
        own = optimizer["lr_by_name"]
        optimizer["lr_by_name"] = own | optimizer_preset.get("lr_by_name", {}) | own
    if scheduler_preset["type"] == "constant" and "num_warmup_steps" in scheduler:
        scheduler.setdefault("type", "constant_with_warmup")
    if scheduler.get("type") == "warmup_stable_decay" != scheduler_preset["type"]:
        scheduler_preset.pop("num_decay_steps", None)  # there it is a step, and here a length
    # The peak rate has two names. Whichever the user gives sets both.
    if "peak_lr" in scheduler:
        optimizer.setdefault("lr", scheduler["peak_lr"])
    optimizer = _fill("optimizer", optimizer, optimizer_preset, _OPTIMIZERS)
    if config.optimizer.lr is not None or "peak_lr" not in scheduler_preset:
        scheduler_preset["peak_lr"] = optimizer["lr"]
    scheduler = _fill("scheduler", scheduler, scheduler_preset, _SCHEDULERS)
    if (
        scheduler["type"] == scheduler_preset["type"] == "frozen_warmup_constant"
        and config.policy.preset_has_groups
    ):
        raise UserError(
            f"The preset of {config.policy.type} gives its heads a schedule of their own, which Paceline can't. "
            "Choose one for all parameters with another --scheduler.type."
        )
    if (
        optimizer["type"] == "sgd"
        and optimizer["nesterov"]
        and (not optimizer["momentum"] or optimizer["dampening"])
    ):
        raise UserError("--optimizer.nesterov needs --optimizer.momentum above 0, and no dampening.")
    resolved = OptimizerConfig(**optimizer)
    if resolved.moment_dtype == "float32":
        resolved.moment_dtype = None  # the same run as without the flag
    if resolved.moment_dtype and not suits_bf16_moments(resolved):
        raise UserError(
            f"--optimizer.moment_dtype=bfloat16 would round away the decay of betas {list(optimizer['betas'])}. "
            f"Leave it out, or set both --optimizer.betas to {_LARGEST_BF16_BETA} or less."
        )
    return resolved, SchedulerConfig(**scheduler)


def suits_bf16_moments(optimizer: OptimizerConfig) -> bool:
    return optimizer.type in ("adam", "adamw") and max(optimizer.betas or [1]) <= _LARGEST_BF16_BETA


def _given(section: OptimizerConfig | SchedulerConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if value is not None and value != []}


def _fill(
    section: str, given: dict[str, Any], preset: dict[str, Any], types: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    kind = given.get("type") or preset["type"]
    for name in given.keys() - types[kind].keys() - {"type"}:
        others = " or ".join(other for other, fields in types.items() if name in fields)
        raise UserError(
            f"--{section}.{name} means nothing to the {section} {kind}. "
            f"Leave it out, or set --{section}.type to {others}."
        )
    values = {name: given.get(name, preset.get(name, default)) for name, default in types[kind].items()}
    if missing := [
        f"--{section}.{name}" for name in values if values[name] is None and name not in _OPTIONAL
    ]:
        raise UserError(f"--{section}.type={kind} needs {', '.join(missing)}.")
    return {"type": kind, **values}
