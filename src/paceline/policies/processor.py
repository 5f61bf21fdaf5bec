"""Between raw batches, in the robot's units, and the normalized ones that a policy reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from paceline.config.policy import NORMALIZATION_EPSILON, NORMALIZATION_STATS, PolicyConfig
from paceline.errors import UserError
from paceline.features import ACTION, Batch, Feature, FeatureType, Stats
from paceline.policies.relative import RelativeActionsConfig


@dataclass
class _Scaling:
    """normalized = (value - origin) / unit + offset"""

    origin: Tensor
    unit: Tensor
    offset: float


class Processor:
    may_cut_prompts = False
    """Whether `expect` lets instructions pass that are too long."""

    prompt_length = 0

    def __init__(self, config: PolicyConfig, stats: Stats) -> None:
        self.config = config
        self.stats = stats
        self._scalings = {
            key: _scaling(key, feature, config.normalization_mapping.get(feature.type), stats.get(key, {}))
            for key, feature in config.features.items()
            if key in config.windows().offsets
        }
        self._relative: Tensor | None = None
        if isinstance(config, RelativeActionsConfig) and config.use_relative_actions:
            self._relative = torch.tensor(config.relative_joints, device="cpu")
            self._present_joints = config.present_joints

    def to(self, device: torch.device | str) -> Self:
        for scaling in filter(None, self._scalings.values()):
            scaling.origin, scaling.unit = scaling.origin.to(device), scaling.unit.to(device)
        if self._relative is not None:
            self._relative = self._relative.to(device)
        return self

    def expect(self, tasks: Sequence[str]) -> None:
        """Told the data's instructions before the first batch."""

    def describe_prompts(self, tasks: Sequence[str]) -> str:
        """All that the policy will see of these instructions, for the key of a cache."""
        return ""

    def on_host(self, batch: Batch) -> Batch:
        """The work that needs no device. It runs in the loader's threads, before the transfer."""
        return batch

    def __call__(self, batch: Batch) -> Batch:
        if self._relative is not None and ACTION in batch:
            batch = {**batch, ACTION: batch[ACTION] - self._origin(batch)}
        return {
            key: self.normalize(key, value) if key in self._scalings else value
            for key, value in batch.items()
        }

    def actions(self, chunk: Tensor, raw_batch: Batch) -> Tensor:
        """The actions that a policy predicted for `raw_batch`, in the robot's units."""
        config = self.config
        if chunk.shape[2:] != (config.action_dim,) or chunk.shape[1] < config.n_action_steps:
            raise UserError(
                f"predict returns the shape {tuple(chunk.shape)}. Return (batch, T, {config.action_dim}), "
                f"with T at least n_action_steps={config.n_action_steps}."
            )
        actions = self.unnormalize(ACTION, chunk)
        return actions if self._relative is None else actions + self._origin(raw_batch)

    def _origin(self, raw_batch: Batch) -> Tensor:
        """(B, 1, A): what relative actions are counted from."""
        assert self._relative is not None
        return self._present_joints(raw_batch).to(self._relative.device) * self._relative

    def normalize(self, key: str, value: Tensor) -> Tensor:
        scaling = self._scalings[key]
        is_bytes = value.dtype == torch.uint8 and key in self.config.cameras
        value = value.to(torch.float32, copy=scaling is not None)  # the only copy, since images are large
        if is_bytes:
            value.div_(255)
        if scaling is None:
            return value
        value.sub_(scaling.origin).div_(scaling.unit)
        return value.add_(scaling.offset) if scaling.offset else value

    def unnormalize(self, key: str, value: Tensor) -> Tensor:
        scaling = self._scalings[key]
        return value if scaling is None else (value - scaling.offset) * scaling.unit + scaling.origin


def _scaling(key: str, feature: Feature, mode: str | None, stats: dict[str, np.ndarray]) -> _Scaling | None:
    if mode is None:
        raise UserError(
            f"--policy.normalization_mapping has no entry for {feature.type}, the type of {key}. "
            "Add one; IDENTITY leaves the values as they are."
        )
    if mode == "IDENTITY":
        return None
    first, second = (_statistic(key, feature, mode, stats, name) for name in NORMALIZATION_STATS[mode])
    if mode == "MEAN_STD":
        return _Scaling(first, second + NORMALIZATION_EPSILON, offset=0.0)
    span = second - first
    return _Scaling(first, torch.where(span == 0, NORMALIZATION_EPSILON, span) / 2, offset=-1.0)


def _statistic(key: str, feature: Feature, mode: str, stats: dict[str, np.ndarray], name: str) -> Tensor:
    shape = (feature.shape[0], 1, 1) if feature.type is FeatureType.VISUAL else feature.shape
    if name not in stats:
        fault = "is missing"
    elif np.size(stats[name]) != np.prod(shape):
        fault = f"has the shape {np.shape(stats[name])} in place of {shape}"
    elif not np.isfinite(stats[name]).all():
        fault = "is not finite"
    else:
        return torch.tensor(np.reshape(stats[name], shape), dtype=torch.float32, device="cpu")
    raise UserError(
        f"{key} can't be normalized by {mode}: its statistic '{name}' {fault}. "
        "Take the statistics from a dataset that has it (when fine-tuning, with --finetune.stats=dataset), "
        "or change --policy.normalization_mapping."
    )
