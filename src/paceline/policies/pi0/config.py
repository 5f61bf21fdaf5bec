"""The settings of pi0 and pi0.5."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from paceline.config.checks import at_least, one_of
from paceline.errors import UserError
from paceline.features import STATE
from paceline.policies.flow.config import FlowConfig

if TYPE_CHECKING:
    from paceline.features import Stats
    from paceline.policies.pi0.model import PaliGemmaFlow
    from paceline.policies.pi0.processor import Pi0Processor

PALIGEMMA = "google/paligemma-3b-pt-224"
PATCH = 14


@dataclass
class Pi0Config(FlowConfig):
    type: ClassVar[str] = "pi0"

    paligemma_variant: str = "gemma_2b"
    """gemma_2b; or dummy, a tiny model for tests, with 1,024 tokens, which LeRobot can't load."""
    action_expert_variant: str = "gemma_300m"
    """gemma_300m or gemma_2b; dummy goes with a dummy PaliGemma."""
    tokenizer_name: str = PALIGEMMA
    """LeRobot's text_tokenizer_name: a folder, or a Hub id[@revision]. PaliGemma's is gated."""
    dtype: str = "float32"
    """bfloat16 trains in mixed precision. Weights that train are always kept in float32."""
    gradient_checkpointing: bool = False
    """The same as --accelerator.activation_checkpointing.mode=full."""
    image_resolution: tuple[int, int] = (224, 224)
    """The square that images are fitted into."""
    centre_images: bool = True
    """false pads at the top left, as LeRobot did up to 0.3.3. Today's LeRobot refuses such a checkpoint."""
    num_inference_steps: int = 10
    """Euler steps in a prediction."""
    time_sampling_beta_alpha: float = 1.5
    """Training draws the flow's time as offset + scale × Beta(alpha, beta)."""
    time_sampling_beta_beta: float = 1.0
    """Must be 1."""
    time_sampling_scale: float = 0.999
    """The scale of those times."""
    time_sampling_offset: float = 0.001
    """The least of those times."""
    use_relative_actions: bool = False
    """Predict each action's difference from the present state."""
    relative_exclude_joints: list[str] = field(default_factory=lambda: ["gripper"])
    """Joints whose names contain one of these stay absolute."""
    action_feature_names: list[str] | None = None
    """The names of the joints; by default the dataset's."""

    optimizer_lr: float = 2.5e-5
    """AdamW's peak learning rate."""
    optimizer_weight_decay: float = 0.01
    """AdamW's weight decay."""
    optimizer_grad_clip_norm: float = 1.0
    """Largest gradient norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, self, "policy.", "num_inference_steps")
        at_least(1e-9, self, "policy.", "time_sampling_beta_alpha")
        at_least(0, self, "policy.", "time_sampling_scale", "time_sampling_offset")
        one_of(("float32", "bfloat16"), self, "policy.", "dtype")
        one_of(("gemma_2b", "dummy"), self, "policy.", "paligemma_variant")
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

    def build(self) -> "PaliGemmaFlow":
        from paceline.device.kernel_swap import use_cpu_kernels
        from paceline.policies.pi0.model import Pi0

        return use_cpu_kernels(Pi0(self))

    def build_processor(self, stats: "Stats") -> "Pi0Processor":
        from paceline.policies.pi0.processor import Pi0Processor

        return Pi0Processor(self, stats)


@dataclass
class Pi05Config(Pi0Config):
    type: ClassVar[str] = "pi05"

    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
    )
    """For STATE and ACTION: QUANTILES, QUANTILE10, MIN_MAX, MEAN_STD or IDENTITY. VISUAL stays IDENTITY."""
    tokenizer_max_length: int = 200
    """Prompts, which include the state, are cut to this many tokens."""

    def build(self) -> "PaliGemmaFlow":
        from paceline.device.kernel_swap import use_cpu_kernels
        from paceline.policies.pi0.model import Pi05

        return use_cpu_kernels(Pi05(self))

    def build_processor(self, stats: "Stats") -> "Pi0Processor":
        from paceline.policies.pi0.processor import Pi05Processor

        return Pi05Processor(self, stats)
