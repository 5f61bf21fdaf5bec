"""The settings of SmolVLA."""

import logging
from dataclasses import dataclass
from typing import ClassVar

from paceline.config.capabilities import Implementation
from paceline.config.fields.properties import flag, needs_other
from paceline.config.policy import NEW_WEIGHTS
from paceline.errors import UserError
from paceline.policies.flow.config import WITHOUT_PEFT, FlowConfig

logger = logging.getLogger(__name__)


@dataclass
class SmolVLAConfig(FlowConfig, prefix="policy."):
    type: ClassVar[str] = "smolvla"
    builtin = True
    implementation = Implementation(
        model="paceline.policies.smolvla.model:SmolVLA",
        processor="paceline.policies.smolvla.processor:SmolVLAProcessor",
        format="paceline.compat.formats:TokenizerFormat",
    )
    sized_by_vlm: ClassVar[bool] = True

    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    """The SmolVLM that gives the sizes, tokenizer and first weights: a folder, or a Hub id[@revision]."""
    load_vlm_weights: bool = flag(True, NEW_WEIGHTS._replace(refuse="never"), training_only=True)
    """Start a new policy from that model's weights. false asks for a random VLM, even where it is frozen."""
    freeze_vision_encoder: bool = True
    """Don't train the vision tower. To train it, train_expert_only must be false too."""
    train_expert_only: bool = True
    train_state_proj: bool = flag(True, WITHOUT_PEFT, training_only=True)
    """Train the projection of the state."""
    num_vlm_layers: int = 16
    """How many of the VLM's layers to keep; 0 or less keeps all."""
    num_expert_layers: int = -1
    """The expert has a layer for each of the VLM's: this is that number, or 0 or less."""
    expert_width_multiplier: float = flag(0.75, min=1e-9)
    """The expert's width, as a share of the VLM's."""
    attention_mode: str = flag("cross_attn", choices=("cross_attn", "self_attn"), reinterprets_weights=True)
    """self_attn, or cross_attn, where in some layers actions see the VLM's tokens but not each other."""
    self_attn_every_n_layers: int = flag(
        2, needs_other("policy.attention_mode", "self_attn"), reinterprets_weights=True
    )
    """With cross_attn, actions attend to each other in every n-th layer; with 0 or less, in none."""
    resize_imgs_with_padding: tuple[int, int] = (512, 512)
    """The square that images are fitted into."""
    add_image_special_tokens: bool = flag(False, reinterprets_weights=True)
    """Put SmolVLM's marker tokens around each image."""
    num_steps: int = flag(10, min=1)
    """Euler steps in a prediction."""
    pad_language_to: str = flag("longest", choices=("longest", "max_length"))
    """How LeRobot pads prompts: longest or max_length. Padding is masked, and changes no result."""
    prefix_length: int = flag(-1, only_pads=True)
    """The length to which LeRobot pads the prefix. Padding is masked, and changes no result."""
    use_cache: bool = True
    """Must be true: the prefix is computed once for all steps of a prediction."""
    adapt_to_pi_aloha: bool = False
    """Must be false: joints are not converted to the conventions of pi's ALOHA."""
    use_delta_joint_actions_aloha: bool = False
    """Must be false, as in LeRobot."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (
            ("use_cache", True),
            ("adapt_to_pi_aloha", False),
            ("use_delta_joint_actions_aloha", False),
        ):
            if getattr(self, name) != value:
                raise UserError(
                    f"--policy.{name}={str(not value).lower()} is not implemented. "
                    f"Use --policy.{name}={str(value).lower()}."
                )
        if self.resize_imgs_with_padding[0] != self.resize_imgs_with_padding[1]:
            raise UserError(
                f"--policy.resize_imgs_with_padding={list(self.resize_imgs_with_padding)} is not a square, "
                "which SmolVLM needs. Give the same number twice."
            )

    @property
    def tokenizer(self) -> str:
        return self.vlm_model_name

    def check_features(self) -> None:
        super().check_features()
        if self.train_expert_only and not self.freeze_vision_encoder:
            logger.warning(
                "--policy.freeze_vision_encoder=false has no effect without --policy.train_expert_only=false."
            )
