"""The run's settings as a checkpoint carries them: in LeRobot's file, and in full in one of ours."""

from pathlib import Path
from typing import Any

from paceline.compat.files import write_json
from paceline.compat.policy_config import write_policy_fields
from paceline.config.codec import encode
from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.config.train import TrainConfig

LEROBOT_NAME = "train_config.json"
OUR_NAME = "paceline_config.json"

# LeRobot's parser refuses any field that it doesn't know, so each section lists those that it does.
_TOP_LEVEL = (
    "output_dir job_name seed cudnn_deterministic num_workers prefetch_factor env_eval_freq log_freq "
    "eval_steps max_eval_samples tolerance_s save_checkpoint save_freq rename_map wandb"
)
_DATASET = "repo_id root episodes revision image_transforms use_imagenet_stats video_backend eval_split"
_EVAL = "n_episodes batch_size use_async_envs"
_ENVS = {
    "pusht": "type task fps episode_length obs_type visualization_width visualization_height",
    "aloha": "type task fps episode_length obs_type",
}
_OPTIMIZERS = {
    "adam": "type lr weight_decay grad_clip_norm betas eps",
    "adamw": "type lr weight_decay grad_clip_norm betas eps",
    "sgd": "type lr weight_decay grad_clip_norm momentum dampening nesterov",
}
_SCHEDULERS = {
    "diffuser": "type name num_warmup_steps",
    "cosine_decay_with_warmup": "type num_warmup_steps num_decay_steps peak_lr decay_lr",
    "vqbet": "type num_warmup_steps num_vqvae_training_steps num_cycles",
}


def write_train_config(
    folder: Path,
    config: TrainConfig,
    *,
    steps: int,
    batch_size: int,
    optimizer: OptimizerConfig,
    scheduler: SchedulerConfig,
) -> None:
    """Write both files into `folder`. The keywords are what the run resolved; `batch_size` is per process."""
    ours = encode(config)
    dataset = _pick(ours["dataset"], _DATASET)
    dataset.setdefault("repo_id", _local_name(config))
    theirs = _pick(ours, _TOP_LEVEL) | {
        "dataset": dataset,
        "policy": write_policy_fields(config.policy),
        "env": _variant(ours["env"], _ENVS),
        "eval": _pick(ours["eval"], _EVAL),
        "steps": steps,
        "batch_size": batch_size,
        **_optimization(config, optimizer, scheduler),
    }
    for name, content in ((LEROBOT_NAME, theirs), (OUR_NAME, ours)):
        write_json(folder / name, content)


def _optimization(
    config: TrainConfig, optimizer: OptimizerConfig, scheduler: SchedulerConfig
) -> dict[str, Any]:
    their_optimizer, their_scheduler = (
        _variant(encode(optimizer), _OPTIMIZERS),
        _variant(encode(scheduler), _SCHEDULERS),
    )
    untouched = config.optimizer == OptimizerConfig() and config.scheduler == SchedulerConfig()
    # With the preset on, LeRobot ignores both sections; with it off, it insists on both. It has no Muon.
    preset = (config.use_policy_training_preset and untouched) or their_optimizer is None
    if not preset and their_scheduler is None:
        warmup = scheduler.num_warmup_steps or 0
        their_scheduler = {"type": "diffuser", "name": "constant_with_warmup", "num_warmup_steps": warmup}
    return {"use_policy_training_preset": preset, "optimizer": their_optimizer, "scheduler": their_scheduler}


def _local_name(config: TrainConfig) -> str:
    """LeRobot needs a repo_id even for a folder."""
    root = config.dataset.root
    return f"local/{Path(root).absolute().name if root else 'dataset'}"


def _variant(section: dict[str, Any] | None, fields_by_type: dict[str, str]) -> dict[str, Any] | None:
    if section is None or section["type"] not in fields_by_type:
        return None
    return _pick(section, fields_by_type[section["type"]])


def _pick(section: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: section[name] for name in names.split() if section[name] is not None}
