"""The fixes that change what a run of an earlier format computes. Its resume names them, and asks."""

from dataclasses import replace

from paceline.config.train import TrainConfig
from paceline.data.dataset import Dataset
from paceline.data.samples import Samples
from paceline.engine.presets import resolve_optimization
from paceline.engine.saved_run import SavedRun
from paceline.policies.act.config import ACTConfig


def as_it_ran(saved: SavedRun, config: TrainConfig) -> tuple[TrainConfig, dict[str, str]]:
    """The saved `config` as the settings that give the same training today, and why each of those differs."""
    policy, rate = config.policy, config.optimizer.lr
    if saved.format_version > 1 or not isinstance(policy, ACTConfig) or rate is None:
        return config, {}
    if resolve_optimization(config)[0].lr_by_name == config.optimizer.lr_by_name:
        return config, {}
    cause = (
        f"an earlier Paceline ignored it, and trained the backbone at {rate:g}; "
        f"to go on like that, add --policy.optimizer_lr_backbone={rate!r}"
    )
    return replace(config, policy=replace(policy, optimizer_lr_backbone=rate)), {
        "policy.optimizer_lr_backbone": cause
    }


def corrections(config: TrainConfig, dataset: object, samples: object) -> list[str]:
    """What these settings now compute otherwise than in format 1. No flag brings those faults back."""
    if not isinstance(dataset, Dataset) or not isinstance(samples, Samples):
        return []
    origins = (entry for recording in dataset.robot.recordings for entry in recording.items())
    reordered = dict.fromkeys(key for key, origin in origins if origin.order)
    return [f"the joints of {key} are now matched by name, and no longer by position" for key in reordered]
