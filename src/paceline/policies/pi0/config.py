"""The settings of pi0 and pi0.5."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from paceline.config.capabilities import Implementation
from paceline.config.fields.properties import flag, needs_on
from paceline.config.fields.section import one_of
from paceline.config.policy import PolicyConfig, RunFacts
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Windows, pad_key
from paceline.policies.flow.config import FlowConfig

logger = logging.getLogger(__name__)

PALIGEMMA = "google/paligemma-3b-pt-224"
PATCH = 14
_MOST_CHUNKS = 20_000


@dataclass
class Pi0Config(FlowConfig, prefix="policy."):
    type: ClassVar[str] = "pi0"
    builtin = True
    implementation = Implementation(
        model="paceline.policies.pi0.model:Pi0",
        processor="paceline.policies.pi0.processor:Pi0Processor",
        format="paceline.compat.formats:TokenizerFormat",
    )

    paligemma_variant: str = flag("gemma_2b", choices=("gemma_2b", "dummy"))
    """gemma_2b; or dummy, a tiny model for tests, with 1,024 tokens, which LeRobot can't load."""
    action_expert_variant: str = "gemma_300m"
    """gemma_300m or gemma_2b; dummy goes with a dummy PaliGemma."""
    tokenizer_name: str = PALIGEMMA
    """LeRobot's text_tokenizer_name: a folder, or a Hub id[@revision]. PaliGemma's is gated."""
    dtype: str = flag("float32", choices=("float32", "bfloat16"))
    """bfloat16 trains in mixed precision. Weights that train are always kept in float32."""
    gradient_checkpointing: bool = False
    """The same as --accelerator.activation_checkpointing.mode=full."""
    image_resolution: tuple[int, int] = (224, 224)
    """The square that images are fitted into."""
    centre_images: bool = flag(True, reinterprets_weights=True)
    """false pads at the top left, as LeRobot did up to 0.3.3. Today's LeRobot refuses such a checkpoint."""
    num_inference_steps: int = flag(10, min=1)
    """Euler steps in a prediction."""
    time_sampling_beta_alpha: float = flag(1.5, min=1e-9, training_only=True)
    """Training draws the flow's time as offset + scale × Beta(alpha, beta)."""
    time_sampling_beta_beta: float = flag(1.0, training_only=True)
    """Must be 1."""
    time_sampling_scale: float = flag(0.999, min=0, training_only=True)
    """The scale of those times."""
    time_sampling_offset: float = flag(0.001, min=0, training_only=True)
    """The least of those times."""
    use_relative_actions: bool = flag(False, chooses_stats=True)
    """Predict each action's difference from the present state."""
    relative_exclude_joints: list[str] = flag(
        lambda: ["gripper"], needs_on("policy.use_relative_actions"), chooses_stats=True
    )
    """Joints whose names contain one of these stay absolute."""
    action_feature_names: list[str] | None = flag(None, chooses_stats=True)
    """The names of the joints; by default the dataset's."""

    optimizer_lr: float = 2.5e-5
    optimizer_weight_decay: float = 0.01
    optimizer_grad_clip_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        experts = ("dummy",) if self.paligemma_variant == "dummy" else ("gemma_300m", "gemma_2b")
        one_of(experts, self, "policy.", "action_expert_variant")
        if self.time_sampling_beta_beta != 1:
            raise UserError(
                f"--policy.time_sampling_beta_beta={self.time_sampling_beta_beta} is not implemented. "
                "Leave it at 1, and shape the times with --policy.time_sampling_beta_alpha."
            )
        height, width = self.image_resolution
        if height != width or height < PATCH:
            raise UserError(
                f"--policy.image_resolution=[{height},{width}] doesn't suit PaliGemma. "
                f"Give the same number twice, {PATCH} or more."
            )

    @property
    def tokenizer(self) -> str:
        return self.tokenizer_name

    @property
    def relative_joints(self) -> list[bool]:
        """For each joint of the action, whether the policy predicts it relative to the state."""
        names = (self.action_feature_names or []) + [""] * self.action_dim
        words = [word.lower() for word in self.relative_exclude_joints if word]
        return [
            self.use_relative_actions and not any(word in name.lower() for word in words)
            for name in names[: self.action_dim]
        ]

    def check_features(self) -> None:
        super().check_features()
        if self.use_relative_actions and (size := self.input_features[STATE].shape[0]) < self.action_dim:
            raise UserError(
                f"Relative actions subtract the state from the action, but the state has {size} values and "
                f"the action {self.action_dim}. Use --policy.use_relative_actions=false."
            )

    def for_run(self, run: RunFacts) -> Self:
        """With the joints' names. A base's may describe another robot, and give way to the dataset's."""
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
        samples = dataset.samples(Windows({STATE: None, ACTION: tuple(range(self.chunk_size))}))
        anchors = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_CHUNKS)).round()
        batch = samples.gather(anchors.astype(np.int64))
        origins = batch[STATE].numpy()[:, None, : self.action_dim] * self.relative_joints
        return (batch[ACTION].numpy() - origins)[~batch[pad_key(ACTION)].numpy()]

    def check_statistics_of(self, saved: PolicyConfig) -> None:
        if not isinstance(saved, Pi0Config):
            return
        if saved.action_dim == self.action_dim and saved.relative_joints != self.relative_joints:
            raise UserError(
                "Other joints are relative than in the checkpoint, so its statistics don't describe these "
                "actions. Use --finetune.stats=dataset."
            )


@dataclass
class Pi05Config(Pi0Config, prefix="policy."):
    type: ClassVar[str] = "pi05"
    builtin = True
    implementation = Implementation(
        model="paceline.policies.pi0.model:Pi05",
        processor="paceline.policies.pi0.processor:Pi05Processor",
        format="paceline.compat.formats:TokenizerFormat",
    )

    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
    )
    """For STATE and ACTION: QUANTILES, QUANTILE10, MIN_MAX, MEAN_STD or IDENTITY. VISUAL stays IDENTITY."""
    tokenizer_max_length: int = 200
    """Prompts, which include the state, are cut to this many tokens."""


def _excluded_by_default(base: PolicyConfig | None) -> list[str]:
    return (base if isinstance(base, Pi0Config) else Pi0Config()).relative_exclude_joints
