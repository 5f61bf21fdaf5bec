"""ACT's settings, with LeRobot's names and defaults."""

from dataclasses import dataclass, replace
from typing import ClassVar

from paceline.config.capabilities import Implementation
from paceline.config.fields.properties import flag, needs_on
from paceline.config.fields.section import at_least
from paceline.config.optimizer import OptimizerConfig
from paceline.config.policy import NEW_WEIGHTS
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Windows
from paceline.policies.builtin import BuiltinConfig
from paceline.policies.resnet.config import IMAGENET_RESNET18, RESNETS, check_rgb, weights_source


@dataclass
class ACTConfig(BuiltinConfig, prefix="policy."):
    type: ClassVar[str] = "act"
    builtin = True
    implementation = Implementation(model="paceline.policies.act.model:ACT")

    n_obs_steps: int = flag(1, choices=(1,))
    chunk_size: int = flag(100, min=1)
    """Actions in each prediction."""
    n_action_steps: int = 100

    vision_backbone: str = flag("resnet18", choices=RESNETS)
    """resnet18, resnet34, resnet50, resnet101 or resnet152; all cameras share it."""
    pretrained_backbone_weights: str | None = flag(IMAGENET_RESNET18, NEW_WEIGHTS, training_only=True)
    """The backbone's first weights: torchvision's name, a Hub id or a .safetensors file; null for random ones."""
    replace_final_stride_with_dilation: bool = flag(False, reinterprets_weights=True)
    """Keep four times as many image tokens. For resnet50 and deeper."""

    pre_norm: bool = False
    """Normalize the input of each sublayer rather than the sum after it."""
    dim_model: int = flag(512, min=1)
    """Width of the transformers."""
    n_heads: int = flag(8, min=1, reinterprets_weights=True)
    """Attention heads."""
    dim_feedforward: int = flag(3200, min=1)
    """Width of the feed-forward layers."""
    feedforward_activation: str = flag("relu", choices=("relu", "gelu"), reinterprets_weights=True)
    """relu or gelu."""
    n_encoder_layers: int = flag(4, min=1)
    """Layers over the observation's tokens."""
    n_decoder_layers: int = flag(1, min=1)
    """Layers over the chunk's queries."""
    use_vae: bool = True
    """Train as a conditional VAE, whose latent holds the style of a demonstration."""
    latent_dim: int = flag(32, needs_on("policy.use_vae"), min=1)
    """Size of that latent."""
    n_vae_encoder_layers: int = flag(4, needs_on("policy.use_vae"))
    """Layers that infer the latent from the demonstrated actions."""

    temporal_ensemble_coeff: float | None = None
    """Average overlapping chunks, the i-th oldest with weight exp(-coeff × i). Needs n_action_steps=1."""
    dropout: float = flag(0.1, training_only=True)
    """Dropout in the transformers."""
    kl_weight: float = flag(10.0, needs_on("policy.use_vae"), min=0, training_only=True)
    """Weight of the latent's KL divergence in the loss."""

    optimizer_lr: float = flag(1e-5, min=0)
    """AdamW's learning rate."""
    optimizer_weight_decay: float = flag(1e-4, min=0)
    """AdamW's weight decay."""
    optimizer_lr_backbone: float = flag(1e-5, min=0)
    """The backbone's learning rate, which neither optimizer_lr nor --optimizer.lr changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1 if self.use_vae else 0, self, "policy.", "n_vae_encoder_layers")
        if not 0 <= self.dropout < 1:
            raise UserError(f"--policy.dropout={self.dropout} is out of range. It must lie in [0, 1).")
        if self.dim_model % self.n_heads:
            raise UserError(
                f"--policy.dim_model={self.dim_model} can't be split over --policy.n_heads={self.n_heads}. "
                "Make it a multiple of that."
            )
        self._check_chunk(self.chunk_size)
        if self.temporal_ensemble_coeff is not None and self.n_action_steps != 1:
            raise UserError(
                "--policy.temporal_ensemble_coeff needs a prediction at every step. "
                "Add --policy.n_action_steps=1."
            )
        if self.replace_final_stride_with_dilation and not RESNETS[self.vision_backbone].bottleneck:
            raise UserError(
                f"{self.vision_backbone} has no dilated form. Leave out "
                "--policy.replace_final_stride_with_dilation, or use --policy.vision_backbone=resnet50."
            )

    @property
    def vectors(self) -> list[str]:
        """The observations that become one token each."""
        return [key for key in (STATE, ENV_STATE) if key in self.input_features]

    def windows(self) -> Windows:
        observed = dict.fromkeys([*self.vectors, *self.cameras])
        return Windows({**observed, ACTION: tuple(range(self.chunk_size))})

    def check_features(self) -> None:
        super().check_features()
        if not self.cameras and ENV_STATE not in self.input_features:
            raise UserError(
                f"ACT needs a camera or {ENV_STATE}, and has only {list(self.input_features)}. "
                "Give a feature one of those roles with --rename_map."
            )
        for key in self.cameras:
            check_rgb(key, self.input_features[key])
        if self.cameras and self.dim_model % 4:
            raise UserError(
                f"--policy.dim_model={self.dim_model} can't hold sines and cosines of rows and columns. "
                "Make it a multiple of 4."
            )
        if self.cameras and self.pretrained_backbone_weights:
            weights_source(self.vision_backbone, self.pretrained_backbone_weights)

    def optimizer_preset(self) -> OptimizerConfig:
        rates = {"backbone.*": self.optimizer_lr_backbone} if self.cameras else None
        return replace(super().optimizer_preset(), lr_by_name=rates)
