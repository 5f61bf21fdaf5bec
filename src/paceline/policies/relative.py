"""Relative actions: a policy predicts a chunk's differences from the state at which it starts."""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from paceline.config.fields.properties import flag, needs_on
from paceline.config.policy import PolicyConfig, RunFacts
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Batch, Windows, pad_key

logger = logging.getLogger(__name__)

_MOST_CHUNKS = 20_000
_RELATIVE = needs_on("policy.use_relative_actions")


@dataclass
class RelativeActionsConfig(PolicyConfig):
    builtin = True
    always_names_joints: ClassVar[bool] = False
    """Whether action_feature_names is filled in for absolute actions too."""

    use_relative_actions: bool = flag(False, chooses_stats=True)
    """Predict each action's difference from the present state."""
    relative_exclude_joints: list[str] = flag(lambda: ["gripper"], _RELATIVE, chooses_stats=True)
    """Joints whose names contain one of these stay absolute."""
    action_feature_names: list[str] | None = flag(None, _RELATIVE, chooses_stats=True)
    """The names of the joints; by default the dataset's."""

    @property
    def relative_joints(self) -> list[bool]:
        """For each joint of the action, whether the policy predicts it relative to the state."""
        names = (self.action_feature_names or []) + [""] * self.action_dim
        words = [word.lower() for word in self.relative_exclude_joints if word]
        return [
            self.use_relative_actions and not any(word in name.lower() for word in words)
            for name in names[: self.action_dim]
        ]

    def present_joints(self, raw_batch: Batch) -> Any:
        """(B, 1, A): the part of the present frame's state that relative actions start from."""
        state, offsets = raw_batch[STATE], self.windows().offsets[STATE]
        return (state[:, offsets.index(0)] if offsets else state)[:, None, : self.action_dim]

    def check_features(self) -> None:
        size = self.input_features[STATE].shape[0] if STATE in self.input_features else 0
        if self.use_relative_actions and size < self.action_dim:
            raise UserError(
                f"Relative actions subtract the state from the action, but the state has {size} values and "
                f"the action {self.action_dim}. Use --policy.use_relative_actions=false."
            )

    def for_run(self, run: RunFacts) -> Self:
        """With the joints' names. A base's may describe another robot, and give way to the dataset's."""
        if not (self.use_relative_actions or self.always_names_joints):
            return replace(self, action_feature_names=None)
        names, given = run.joints, self.action_feature_names
        if (
            given is not None
            and given != names
            and given != getattr(run.base(), "action_feature_names", None)
        ):
            if len(given) != len(names):
                raise UserError(
                    f"--policy.action_feature_names has {len(given)} names for {len(names)} joints. "
                    "Name each, or leave the flag out."
                )
            names = given
        for word in self.relative_exclude_joints if self.use_relative_actions else ():
            if any(word.lower() in name.lower() for name in names):
                continue
            message = (
                f"{word!r} in --policy.relative_exclude_joints matches none of the joints {', '.join(names)}, so it "
                "keeps none absolute. Name the joints there, or rename them with --policy.action_feature_names."
            )
            if not run.resumes and word not in _excluded_by_default(run.base()):
                raise UserError(message)
            logger.warning(message)
        return replace(self, action_feature_names=names)

    def derived_actions(self, dataset: Any) -> Any:
        """Relative actions, which spread far less than the absolute ones that a dataset holds."""
        if not self.use_relative_actions:
            return None
        import numpy as np

        names = zip(self.action_feature_names or dataset.names(ACTION), self.relative_joints, strict=True)
        absolute = ", ".join(name for name, relative in names if not relative) or "none"
        logger.info("Actions are relative to the state. Joints that stay absolute: %s.", absolute)
        windows = self.windows()
        samples = dataset.samples(Windows({key: windows.offsets[key] for key in (STATE, ACTION)}))
        anchors = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_CHUNKS)).round()
        batch = samples.gather(anchors.astype(np.int64))
        moves = batch[ACTION].numpy() - self.present_joints(batch).numpy() * self.relative_joints
        return moves[~batch[pad_key(ACTION)].numpy()]

    def check_statistics_of(self, saved: PolicyConfig) -> None:
        if not isinstance(saved, RelativeActionsConfig):
            return
        if saved.action_dim == self.action_dim and saved.relative_joints != self.relative_joints:
            raise UserError(
                "Other joints are relative than in the checkpoint, so its statistics don't describe these "
                "actions. Keep the checkpoint's settings, or fine-tune with --finetune.stats=dataset."
            )


def is_relative(config: PolicyConfig) -> bool:
    """False for LeRobot's other policies, whose own processors see to it."""
    return isinstance(config, RelativeActionsConfig) and config.use_relative_actions


def _excluded_by_default(base: PolicyConfig | None) -> list[str]:
    return (
        base if isinstance(base, RelativeActionsConfig) else RelativeActionsConfig()
    ).relative_exclude_joints
