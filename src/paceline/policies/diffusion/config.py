"""Diffusion Policy's settings, with LeRobot's names and defaults."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

from paceline.config.capabilities import Implementation
from paceline.config.fields.properties import flag, needs_on, needs_other
from paceline.config.fields.section import one_of
from paceline.config.optimizer import DIFFUSER_SHAPES, OptimizerConfig, SchedulerConfig
from paceline.config.policy import NEW_WEIGHTS
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Windows
from paceline.policies.builtin import BuiltinConfig
from paceline.policies.resnet.config import IMAGENET_RESNET18, RESNETS, check_rgb, weights_source

log = logging.getLogger(__name__)

_SMALL_CROP = 0.5  # of the frame; crops that augment keep three quarters or more
_OWN_BETAS = needs_other("policy.beta_schedule", "squaredcos_cap_v2")

FINAL_GROUPS = 8
"""LeRobot's U-Net ends in a GroupNorm of this many groups, whatever n_groups says."""


@dataclass
class DiffusionConfig(BuiltinConfig, prefix="policy."):
    type: ClassVar[str] = "diffusion"
    builtin = True
    implementation = Implementation(model="paceline.policies.diffusion.model:DiffusionPolicy")

    n_obs_steps: int = 2
    horizon: int = flag(64, min=1)
    """Actions in each denoised window, which starts at the oldest observed frame."""
    n_action_steps: int = 32
    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
    )
    drop_n_last_frames: int = flag(7, min=0, training_only=True)
    """Frames at the end of each episode that anchor no sample."""

    vision_backbone: str = flag("resnet18", choices=RESNETS)
    """resnet18, resnet34, resnet50, resnet101 or resnet152."""
    resize_shape: tuple[int, int] | None = flag(None, reinterprets_weights=True)
    """Height and width that images are resized to, before any crop."""
    crop_ratio: float = flag(1.0, reinterprets_weights=True)
    """With resize_shape: the share of each side that the crop keeps."""
    crop_shape: tuple[int, int] | None = flag(None, reinterprets_weights=True)
    """Without resize_shape: height and width of the crop."""
    crop_is_random: bool = flag(True, training_only=True)
    """Crop at a random place in training. Evaluation always takes the centre."""
    pretrained_backbone_weights: str | None = flag(IMAGENET_RESNET18, NEW_WEIGHTS, training_only=True)
    """The backbone's first weights: torchvision's name, a Hub id or a .safetensors file; null for random ones."""
    use_group_norm: bool = False
    """GroupNorm in place of BatchNorm, which makes training the same on any number of ranks."""
    spatial_softmax_num_keypoints: int = flag(32, min=1)
    """Image points that each frame is reduced to."""
    use_separate_rgb_encoder_per_camera: bool = True
    """False shares one image encoder between the cameras."""

    down_dims: tuple[int, ...] = (512, 1024, 2048)
    """Channels at each level of the U-Net."""
    kernel_size: int = flag(5, min=1)
    """Length of the U-Net's convolutions; odd."""
    n_groups: int = flag(8, min=1, reinterprets_weights=True)
    """Groups of the U-Net's GroupNorm."""
    diffusion_step_embed_dim: int = flag(128, min=4)
    """Size of the noise level's embedding."""
    use_film_scale_modulation: bool = True
    """Let the observation scale the U-Net's features as well as shift them."""
    gradient_checkpointing: bool = False
    """The same as --accelerator.activation_checkpointing.mode=full."""

    noise_scheduler_type: str = flag("DDPM", choices=("DDPM", "DDIM"))
    """The sampler: DDPM or DDIM. Training is the same for both."""
    num_train_timesteps: int = flag(100, min=1, reinterprets_weights=True)
    """Noise levels."""
    beta_schedule: str = flag("squaredcos_cap_v2", reinterprets_weights=True)
    """squaredcos_cap_v2, linear, scaled_linear or, for DDPM, sigmoid."""
    beta_start: float = flag(0.0001, _OWN_BETAS, reinterprets_weights=True)
    """Variance added at the first level; squaredcos_cap_v2 has its own."""
    beta_end: float = flag(0.02, _OWN_BETAS, reinterprets_weights=True)
    """Variance added at the last level; squaredcos_cap_v2 has its own."""
    prediction_type: str = flag("epsilon", choices=("epsilon", "sample"), reinterprets_weights=True)
    """What the U-Net predicts: the noise (epsilon) or the clean actions (sample)."""
    clip_sample: bool = True
    """Clip each estimate of the clean actions while sampling."""
    clip_sample_range: float = flag(1.0, needs_on("policy.clip_sample"), min=0)
    """The bound of that clipping, in normalized units."""
    num_inference_steps: int | None = flag(None, min=1)
    """Denoising steps in a prediction; by default num_train_timesteps."""
    sampling_temperature: float = flag(1.0, min=0)
    """Scales the sampler's noise. Below 1 it favours the likelier actions. LeRobot has only 1."""

    compile_model: bool = False
    """The same as --accelerator.compile.enable."""
    compile_mode: str = "reduce-overhead"
    """The mode of torch.compile for compile_model, without CUDA graphs: reduce-overhead runs as default."""
    do_mask_loss_for_padding: bool = flag(False, training_only=True)
    """Leave actions that lie outside the episode out of the loss."""
    loss_type: str = flag("mse", choices=("mse", "l1"), training_only=True)
    """Squared errors (mse) or absolute ones (l1), under which small moves count for more. LeRobot has only mse."""
    training_noise_scale: float = flag(1.0, min=0.01, training_only=True, reinterprets_weights=True)
    """Scales the noise in training. 2 acts much as a sampling_temperature of 0.5 would, and in LeRobot too."""

    optimizer_lr: float = flag(1e-4, min=0)
    """Adam's peak learning rate."""
    optimizer_betas: tuple[float, float] = (0.95, 0.999)
    """Adam's decay rates."""
    optimizer_eps: float = flag(1e-8, min=0)
    """Adam's epsilon."""
    optimizer_weight_decay: float = flag(1e-6, min=0)
    """Adam's weight decay."""
    scheduler_name: str = flag("cosine", choices=DIFFUSER_SHAPES)
    """The schedule, as for --scheduler.name."""
    scheduler_warmup_steps: int = flag(500, min=0)
    """Steps over which the rate rises to its peak."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_unet()
        self._check_noise()
        self._check_crop()

    def _check_unet(self) -> None:
        if not self.down_dims or any(dim < 1 or dim % self.n_groups for dim in self.down_dims):
            raise UserError(
                f"--policy.down_dims={list(self.down_dims)} must list positive multiples of "
                f"--policy.n_groups={self.n_groups}."
            )
        if self.down_dims[0] % FINAL_GROUPS:
            raise UserError(f"--policy.down_dims must start with a multiple of {FINAL_GROUPS}.")
        if self.horizon % 2 ** len(self.down_dims):
            raise UserError(
                f"--policy.horizon={self.horizon} can't be halved at all {len(self.down_dims)} levels "
                f"of --policy.down_dims. Use a multiple of {2 ** len(self.down_dims)}."
            )
        ahead = self.horizon - self.n_obs_steps + 1
        if self.n_action_steps > ahead:
            raise UserError(
                f"--policy.n_action_steps={self.n_action_steps} is more than the {ahead} actions that lie "
                f"ahead in a horizon of {self.horizon}. Lower it, or raise --policy.horizon."
            )
        if self.kernel_size % 2 == 0:
            raise UserError(f"--policy.kernel_size={self.kernel_size} has no centre. Use an odd number.")
        if self.diffusion_step_embed_dim % 2:
            raise UserError(
                f"--policy.diffusion_step_embed_dim={self.diffusion_step_embed_dim} can't hold pairs of "
                "sines and cosines. Use an even number."
            )

    def _check_noise(self) -> None:
        ddpm_only = ("sigmoid",) if self.noise_scheduler_type == "DDPM" else ()
        one_of(("squaredcos_cap_v2", "linear", "scaled_linear", *ddpm_only), self, "policy.", "beta_schedule")
        if not (0 < self.beta_start < 1 and 0 < self.beta_end < 1):
            raise UserError("--policy.beta_start and --policy.beta_end must lie between 0 and 1.")
        if (self.num_inference_steps or 0) > self.num_train_timesteps:
            raise UserError(
                f"--policy.num_inference_steps={self.num_inference_steps} is more than there are noise "
                f"levels. Use {self.num_train_timesteps} or fewer."
            )

    def _check_crop(self) -> None:
        if not 0 < self.crop_ratio <= 1:
            raise UserError(f"--policy.crop_ratio={self.crop_ratio} is out of range. It must lie in (0, 1].")
        for name, shape in (("resize_shape", self.resize_shape), ("crop_shape", self.crop)):
            if shape is not None and (len(shape) != 2 or min(shape) < 1):
                raise UserError(f"--policy.{name}={list(shape)} must be a positive height and width.")
        if self.resize_shape is None and self.crop_ratio < 1:
            raise UserError(
                "--policy.crop_ratio applies to resized images. Add --policy.resize_shape, "
                "or use --policy.crop_shape in its place."
            )
        if self.crop_shape is not None and tuple(self.crop_shape) != self.crop:
            raise UserError(
                "With --policy.resize_shape, the crop follows from --policy.crop_ratio. "
                "Set that, and --policy.crop_shape=null."
            )

    @property
    def crop(self) -> tuple[int, int] | None:
        """Height and width of the crop that applies."""
        if self.resize_shape is None:
            return None if self.crop_shape is None else (self.crop_shape[0], self.crop_shape[1])
        height, width = (int(side * self.crop_ratio) for side in self.resize_shape)
        return (height, width) if self.crop_ratio < 1 else None

    @property
    def resizes_images(self) -> bool:
        return self.resize_shape is not None

    @property
    def encoded_size(self) -> tuple[int, ...]:
        """Height and width of the images that reach the backbone."""
        return self.crop or self.resize_shape or self.input_features[self.cameras[0]].shape[1:]

    def condition_widths(self) -> dict[str, int]:
        """The numbers that each observation adds to the U-Net's condition for each frame, in order."""
        widths = {STATE: self.input_features[STATE].shape[0]} if STATE in self.input_features else {}
        widths |= dict.fromkeys(self.cameras, 2 * self.spatial_softmax_num_keypoints)
        if ENV_STATE in self.input_features:
            widths[ENV_STATE] = self.input_features[ENV_STATE].shape[0]
        return widths

    def windows(self) -> Windows:
        first = 1 - self.n_obs_steps
        observed = dict.fromkeys(self.condition_widths(), tuple(range(first, 1)))
        actions = tuple(range(first, first + self.horizon))
        return Windows({**observed, ACTION: actions}, drop_last=self.drop_n_last_frames)

    def check_features(self) -> None:
        if STATE not in self.input_features or not (self.cameras or ENV_STATE in self.input_features):
            # Renaming helps only if there is a vector to spare for each role.
            vectors = len(self.input_features) - len(self.cameras)
            remedy = (
                "Give a feature the missing role with --rename_map"
                if vectors > (0 if self.cameras else 1)
                else "Use --policy.type=act, which needs only one observation"
            )
            raise UserError(
                f"Diffusion needs {STATE}, and a camera or {ENV_STATE}. It has {list(self.input_features)}. "
                f"{remedy}."
            )
        super().check_features()
        if self.cameras:
            self._check_cameras()
        # A checkpoint that was trained this way still loads as it is.
        is_standardized = self.normalization_mapping.get("ACTION") == "MEAN_STD" and not self.pretrained_path
        if is_standardized and self.clip_sample and self.clip_sample_range == 1:
            raise UserError(
                "With ACTION normalized by MEAN_STD, --policy.clip_sample would keep every action within one "
                "deviation of the mean. Add --policy.clip_sample=false, or widen --policy.clip_sample_range."
            )

    def _check_cameras(self) -> None:
        for key in self.cameras:
            check_rgb(key, self.input_features[key])
        sizes = {key: self.input_features[key].shape[1:] for key in self.cameras}
        if len(set(sizes.values())) > 1:
            raise UserError(f"Diffusion needs cameras of one size, and has {sizes}. Resize or drop some.")
        height, width = self.resize_shape or sizes[self.cameras[0]]
        if self.crop and (self.crop[0] > height or self.crop[1] > width):
            raise UserError(
                f"--policy.crop_shape={list(self.crop)} doesn't fit into images of {height}×{width}. "
                "Use a smaller crop, or null."
            )
        if self.crop_shape and (share := math.prod(self.crop_shape) / (height * width)) < _SMALL_CROP:
            log.warning(
                f"With --policy.crop_shape={list(self.crop_shape)}, the policy sees {share:.1%} of each "
                f"{height}×{width} frame. To shrink whole frames, use --policy.resize_shape with "
                "--policy.crop_shape=null."
            )
        if self.pretrained_backbone_weights:
            weights_source(self.vision_backbone, self.pretrained_backbone_weights)
            if self.use_group_norm:
                raise UserError(
                    "ImageNet weights were trained with BatchNorm, so --policy.use_group_norm=true needs "
                    "--policy.pretrained_backbone_weights=null."
                )

    def optimizer_preset(self) -> OptimizerConfig:
        return replace(super().optimizer_preset(), type="adam")

    def scheduler_preset(self) -> SchedulerConfig:
        return SchedulerConfig(
            type="diffuser", name=self.scheduler_name, num_warmup_steps=self.scheduler_warmup_steps
        )
