"""The settings that `accelerate launch` leaves in the environment, as defaults for our own flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paceline.config.parallel import PRECISIONS, CompileConfig
from paceline.config.text import read_json
from paceline.errors import UserError

_FSDP_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_NO_EQUIVALENT = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": "deepspeed_moe_layer_cls_names",
    "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": "zero3_save_16bit_model",
    "FSDP_IGNORED_MODULES": "fsdp_ignored_modules",
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "fsdp_activation_checkpointing_offload",
}


@dataclass(frozen=True)
class LauncherSettings:
    precision: str | None = None
    dp_shard: int | None = None
    dp_replicate: int | None = None
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    activation_checkpointing: bool = False
    accumulation: int | None = None
    grad_clip_norm: float | None = None
    compile: CompileConfig = field(default_factory=CompileConfig)
    note: str | None = None
    """How a setting was mapped, for the banner."""


def flag_is_on(name: str, env: Mapping[str, str] = os.environ) -> bool:
    return env.get(name, "").lower() not in ("", "0", "false", "no", "none")


def launcher_settings(local_size: int = 1, env: Mapping[str, str] = os.environ) -> LauncherSettings:
    for variable, setting in _NO_EQUIVALENT.items():
        if flag_is_on(variable, env):
            raise _refusal(setting)
    settings = LauncherSettings(
        precision=env.get("ACCELERATE_MIXED_PRECISION"),
        accumulation=_number(env.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"), int),
        compile=_dynamo(env),
    )
    if settings.precision not in (None, *PRECISIONS):
        raise _refusal(f"mixed_precision: {settings.precision}")
    if flag_is_on("ACCELERATE_USE_FSDP", env):
        settings = _with_fsdp(settings, env, local_size)
    if flag_is_on("ACCELERATE_USE_DEEPSPEED", env):
        settings = _with_deepspeed(settings, env)
    if flag_is_on("ACCELERATE_USE_PARALLELISM_CONFIG", env):
        settings = _with_mesh(settings, env)
    return settings


def _refusal(setting: str) -> UserError:
    return UserError(
        f"accelerate's setting {setting} has no equivalent here. Take it out of the launch config."
    )


def _number(value: object, kind: type) -> Any:
    return None if value in (None, "auto", "none", "None") else kind(value)


def _dynamo(env: Mapping[str, str]) -> CompileConfig:
    if not flag_is_on("ACCELERATE_DYNAMO_BACKEND", env):
        return CompileConfig()
    mode = env.get("ACCELERATE_DYNAMO_MODE", "default")
    return CompileConfig(
        enable=True,
        backend=env["ACCELERATE_DYNAMO_BACKEND"].lower(),
        mode=None if mode == "default" else mode,
        fullgraph=flag_is_on("ACCELERATE_DYNAMO_USE_FULLGRAPH", env),
        dynamic=flag_is_on("ACCELERATE_DYNAMO_USE_DYNAMIC", env) or None,
    )


def _with_fsdp(settings: LauncherSettings, env: Mapping[str, str], local_size: int) -> LauncherSettings:
    # FSDP 1 names its strategy, or numbers it, under either variable; FSDP 2 has a boolean in the second.
    names = {str(number): name for number, name in enumerate(_FSDP_STRATEGIES, 1)}
    names |= {"true": "full_shard", "false": "shard_grad_op", "none": "full_shard"}
    given = [env.get(key, "none").lower() for key in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD")]
    strategies = [names.get(value, value) for value in given]
    strategy = next((name for name in strategies if name != "full_shard"), "full_shard")
    if strategy not in _FSDP_STRATEGIES:
        raise _refusal(f"fsdp_sharding_strategy: {strategy}")
    return replace(
        settings,
        dp_shard=1 if strategy == "no_shard" else local_size if strategy.startswith("hybrid") else -1,
        reshard_after_forward=strategy in ("full_shard", "hybrid_shard"),
        cpu_offload=flag_is_on("FSDP_OFFLOAD_PARAMS", env),
        activation_checkpointing=flag_is_on("FSDP_ACTIVATION_CHECKPOINTING", env),
        note=f"accelerate's {strategy.upper()}; the policy's own blocks replace its wrap policy",
    )


def _with_deepspeed(settings: LauncherSettings, env: Mapping[str, str]) -> LauncherSettings:
    file = _deepspeed_file(env)
    zero = file.get("zero_optimization", {})
    stage = _number(zero.get("stage"), int)
    if stage is None:
        stage = int(env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "0" if file and not zero else "2"))
    offload = {
        zero.get(part, {}).get("device", env.get(f"ACCELERATE_DEEPSPEED_{part.upper()}_DEVICE", "none"))
        for part in ("offload_optimizer", "offload_param")
    }
    if "nvme" in offload:
        raise _refusal("offload to NVMe")
    precision = next((name for name in ("bf16", "fp16") if file.get(name, {}).get("enabled") is True), None)
    clip = _number(file.get("gradient_clipping"), float)
    return replace(
        settings,
        precision=precision or settings.precision,
        dp_shard=-1 if stage else 1,
        reshard_after_forward=stage == 3,
        cpu_offload="cpu" in offload,
        accumulation=_number(file.get("gradient_accumulation_steps"), int) or settings.accumulation,
        grad_clip_norm=_number(env.get("ACCELERATE_GRADIENT_CLIPPING"), float) if clip is None else clip,
        note=f"in place of DeepSpeed stage {stage}",
    )


def _deepspeed_file(env: Mapping[str, str]) -> dict[str, Any]:
    if not flag_is_on("ACCELERATE_DEEPSPEED_CONFIG_FILE", env):
        return {}
    path = Path(env["ACCELERATE_DEEPSPEED_CONFIG_FILE"])
    if not isinstance(file := read_json(path), dict):
        raise UserError(f"{path} is no DeepSpeed config. It should be a JSON object.")
    for section in ("optimizer", "scheduler"):
        if section in file:
            raise UserError(f'{path} has a section "{section}". Take it out, and use --{section}.* flags.')
    for size in ("train_batch_size", "train_micro_batch_size_per_gpu"):
        if file.get(size, "auto") != "auto":
            raise UserError(f'{path} fixes {size}. Set it to "auto", and use --batch_size.')
    return file


def _with_mesh(settings: LauncherSettings, env: Mapping[str, str]) -> LauncherSettings:
    def size(axis: str) -> int:
        return _number(env.get(f"PARALLELISM_CONFIG_{axis}_SIZE"), int) or 1

    for axis in ("TP", "CP", "SP"):
        if size(axis) > 1:
            raise _refusal(f"parallelism_config_{axis.lower()}_size: {size(axis)}")
    return replace(settings, dp_shard=size("DP_SHARD"), dp_replicate=size("DP_REPLICATE"))
