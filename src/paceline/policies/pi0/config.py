"""The settings of pi0 and pi0.5."""

from dataclasses import dataclass, field
from typing import ClassVar

from paceline.config.capabilities import Implementation
from paceline.config.fields.properties import flag
from paceline.config.fields.section import one_of
from paceline.errors import UserError
from paceline.policies.flow.config import FlowConfig

PALIGEMMA = "google/paligemma-3b-pt-224"
PATCH = 14


@dataclass
class Pi0Config(FlowConfig, prefix="policy."):
    type: ClassVar[str] = "pi0"
    builtin = True
    always_names_joints = True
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
    action_feature_names: list[str] | None = flag(None, rules=())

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
