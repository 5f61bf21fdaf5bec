"""The run's settings as a checkpoint carries them: in LeRobot's file, and in full in one of ours."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from paceline.compat.adapters import adapter_for
from paceline.compat.files import LEROBOT_NAME, OUR_NAME, write_json
from paceline.compat.policy_config import write_policy_fields
from paceline.config.dataset import DatasetConfig
from paceline.config.fields.schema import own_settings
from paceline.config.finetune import FinetuneConfig
from paceline.config.optimizer import EMA_TYPES, OptimizerConfig, SchedulerConfig
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.policies.relative import is_relative

ACCUMULATION = "accelerator.gradient_accumulation.steps"
COUNTS_OF_STEPS = (
    "steps",
    "save_freq",
    "log_freq",
    "env_eval_freq",
    "eval_steps",
    "scheduler.*_steps",
    "policy.scheduler_*_steps*",
    "policy.n_vqvae_training_steps",
)
"""Patterns of the settings that count micro-batches in LeRobot, and updates here."""

STOPPER = "dataloader_multiprocessing_context"
"""LeRobot parses any text here, and quotes it when it refuses to train. That beats training something else."""
NEEDS_PACELINE = "Only Paceline can repeat this run, since LeRobot lacks"

# LeRobot's parser refuses any field that it doesn't know, so each section lists those that it does.
# Without output_dir it takes a new folder.
_TOP_LEVEL = (
    "job_name seed cudnn_deterministic tf32 num_workers prefetch_factor env_eval_freq log_freq "
    "eval_steps max_eval_samples tolerance_s save_checkpoint save_freq rename_map peft sample_weighting"
)
_DATASET = (
    "repo_id root episodes exclude_episodes revision image_transforms use_imagenet_stats "
    "video_backend eval_split"
)
_EVAL = "n_episodes batch_size use_async_envs max_episode_steps"
_ENVS = {
    "pusht": "type task fps episode_length obs_type instruction visualization_width visualization_height",
    "aloha": "type task fps episode_length obs_type instruction",
    "metaworld": "type task fps obs_type",
    "libero": "type task task_ids fps episode_length obs_type camera_name camera_name_mapping init_states "
    "hard_reset observation_height observation_width control_mode",
}
_OPTIMIZERS = {
    "adam": "type lr weight_decay grad_clip_norm betas eps",
    "adamw": "type lr weight_decay grad_clip_norm betas eps",
    "sgd": "type lr weight_decay grad_clip_norm momentum dampening nesterov",
}


def write_train_config(
    folder: Path,
    config: TrainConfig,
    *,
    steps: int,
    batch_size: int,
    optimizer: OptimizerConfig,
    scheduler: SchedulerConfig,
    accumulation: int = 1,
    ranks: int = 1,
    precision: str | None = None,
    held_out: Collection[int] = (),
    base: Path | None = None,
    reshapes: bool = False,
) -> None:
    """Write both files into `folder`. The keywords are what the run resolved; `batch_size` is the micro-batch.

    `held_out` lists the held-out episodes if they are not those that the config's eval_split would choose.
    `base` is the folder of weights that pretrained_path stands for: LeRobot takes no run or checkpoint there.
    `reshapes`: the run resizes, joins or reorders its data, as a fine-tune may without a flag.
    """
    ours = encode(config)
    policy = _with_preset(config, optimizer, scheduler)
    dataset = _dataset(config.dataset, held_out)
    average = config.ema.kind
    theirs = _pick(ours, _TOP_LEVEL) | {
        "dataset": dataset,
        "policy": write_policy_fields(policy or config.policy)
        | ({"pretrained_path": str(base)} if base else {}),
        "env": config.env and _simulator(ours["env"]),
        "eval": _pick(ours["eval"], _EVAL),
        "eval_steps": config.eval_steps if dataset["eval_split"] else 0,
        "steps": steps,
        "batch_size": batch_size,
        # With the preset on, LeRobot ignores both sections; with it off, it insists on both.
        "use_policy_training_preset": policy is not None or optimizer.type not in _OPTIMIZERS,
        "optimizer": _variant(encode(optimizer), _OPTIMIZERS),
        "scheduler": _scheduler(scheduler, is_preset=policy is not None),
        "ema": {"type": average} | _pick(ours["ema"], " ".join(["update_after_step", *EMA_TYPES[average]]))
        if config.ema.enable
        else None,
        # It refuses another number of ranks, which would make another global batch.
        "parallelism": {"dp_replicate": ranks, "dp_shard": 1},
        "accelerator": {
            "mixed_precision": precision or config.accelerator.mixed_precision or "no",
            "gradient_accumulation": {"steps": accumulation},
            "grad_scaler": ours["accelerator"]["grad_scaler"],
        },
        # By default it would upload.
        "trackio": _pick(ours["trackio"], "enable project") | {"push_to_hub": False},
    }
    lacking = _lacking(config, optimizer, has_preset=policy is not None)
    if lacking := lacking or ["the fitting of the data to the checkpoint's robot"] * reshapes:
        theirs[STOPPER] = f"{NEEDS_PACELINE} {', '.join(lacking)}"
    for name, content in ((LEROBOT_NAME, _in_micro_batches(theirs, accumulation)), (OUR_NAME, ours)):
        write_json(folder / name, content)


def _dataset(config: DatasetConfig, held_out: Collection[int]) -> dict[str, Any]:
    dataset = _pick(encode(config), _DATASET)
    # LeRobot needs a repo_id even for a folder, and splits the episodes in the order of their list.
    dataset.setdefault("repo_id", f"local/{Path(config.root).absolute().name if config.root else 'dataset'}")
    if config.episodes is not None:
        dataset["episodes"] = sorted(set(config.episodes))
    if held_out := held_out or config.eval_episodes or ():
        # It can't be told which ones to validate on, but it can be kept from training on them.
        dataset |= {
            "exclude_episodes": sorted({*held_out, *(config.exclude_episodes or ())}),
            "eval_split": 0.0,
        }
    return dataset


def _with_preset(
    config: TrainConfig, optimizer: OptimizerConfig, scheduler: SchedulerConfig
) -> PolicyConfig | None:
    """The policy's settings whose preset is what the run used. Only a preset gives LeRobot several rates."""
    if not config.use_policy_training_preset:
        return None
    candidates = [config.policy]
    if optimizer.lr_by_name or config.policy.preset_has_groups:
        fields = {f"optimizer_{name}": value for name, value in vars(optimizer).items()}
        if backbone := (optimizer.lr_by_name or {}).get("backbone.*"):
            fields["optimizer_lr_backbone"] = backbone
        fitted = {name: v for name, v in fields.items() if v is not None and hasattr(config.policy, name)}
        candidates += [replace(config.policy, **fitted)]
    for policy in candidates:
        preset = policy.optimizer_preset()
        if _rates(preset) == _rates(optimizer) and _agree(replace(preset, lr_by_name=None), optimizer):
            return policy if _agree(policy.scheduler_preset(), scheduler) else None
    return None


def _rates(optimizer: OptimizerConfig) -> dict[str, float]:
    return {pattern: rate for pattern, rate in (optimizer.lr_by_name or {}).items() if rate != optimizer.lr}


def _agree(preset: Any, resolved: Any) -> bool:
    return all(value in (None, [], getattr(resolved, name)) for name, value in vars(preset).items())


def _scheduler(scheduler: SchedulerConfig, is_preset: bool) -> dict[str, Any] | None:
    if scheduler.type == "constant":
        return None if is_preset else {"type": "constant_with_warmup", "num_warmup_steps": 0}
    return {name: value for name, value in encode(scheduler).items() if value is not None}


def _lacking(config: TrainConfig, optimizer: OptimizerConfig, has_preset: bool) -> list[str]:
    """The flags that shaped the training, and that LeRobot's file can't hold."""
    flags = [
        f"--{section}.{name}"
        for section, kind in (("dataset", DatasetConfig), ("finetune", FinetuneConfig))
        for name, setting in own_settings(kind).items()
        if name not in _DATASET.split()
        and not setting.lerobot_can_omit
        and getattr(getattr(config, section), name) != setting.default
    ]
    policy, adapter = config.policy, adapter_for(config.policy.type)
    flags += [
        f"--policy.{name}"
        for name in adapter.training_fields
        if getattr(policy, name) != getattr(type(policy), name)
    ]
    has_groups = policy.preset_has_groups and config.use_policy_training_preset
    others = {
        f"--optimizer.type={optimizer.type}": optimizer.type not in _OPTIMIZERS,
        "--policy.use_relative_actions": is_relative(policy)
        and "use_relative_actions" in adapter.step_fields,
        "--extra_losses": config.extra_losses,
        "--optimizer.freeze": optimizer.freeze,
        "--optimizer.moment_dtype": optimizer.moment_dtype,
        "rates by parameter beside these optimizer settings": (_rates(optimizer) or has_groups)
        and not has_preset,
    }
    return flags + [flag for flag, applies in others.items() if applies]


def _in_micro_batches(theirs: dict[str, Any], accumulation: int) -> dict[str, Any]:
    def scaled(name: str, value: Any) -> Any:
        counts = isinstance(value, int) and any(fnmatchcase(name, pattern) for pattern in COUNTS_OF_STEPS)
        return value * accumulation if counts else value

    return {
        key: {name: scaled(f"{key}.{name}", value) for name, value in section.items()}
        if isinstance(section, dict)
        else scaled(key, section)
        for key, section in theirs.items()
    }


def _simulator(env: dict[str, Any]) -> dict[str, Any] | None:
    """None for one that LeRobot would refuse, or play otherwise."""
    if env["type"] == "metaworld" and (
        env["obs_type"] not in (None, "pixels", "pixels_agent_pos")
        or "MT" in (env["task"] or "").upper()
        or any(env[name] for name in ("task_ids", "observation_height", "observation_width", "kwargs"))
    ):
        return None
    return _variant(env | {"instruction": env["prompt"]}, _ENVS)


def _variant(section: dict[str, Any], fields_by_type: dict[str, str]) -> dict[str, Any] | None:
    return _pick(section, fields_by_type[section["type"]]) if section["type"] in fields_by_type else None


def _pick(section: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: section[name] for name in names.split() if section.get(name) is not None}
