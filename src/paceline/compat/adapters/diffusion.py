"""Diffusion Policy in a LeRobot checkpoint."""

import re
from typing import TYPE_CHECKING, Any, ClassVar

from paceline.compat.adapters.base import RELATIVE_FIELDS, Adapter, Json, Weights, rewrite
from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.resnet.config import torchvision_name

if TYPE_CHECKING:
    from torch import Tensor

_UNET_NAMES = (
    (r"level_embedding\.up", "diffusion_step_encoder.1"),
    (r"level_embedding\.down", "diffusion_step_encoder.3"),
    (r"\.(down|up)\.(\d+)\.blocks", r".\1_modules.\2"),
    (r"\.halve\.(\d+)", r".down_modules.\1.2"),
    (r"\.double_up\.(\d+)", r".up_modules.\1.2"),
    (r"\.middle\.blocks", ".mid_modules"),
    (r"\.conv\.", ".block.0."),
    (r"\.norm\.", ".block.1."),
    (r"\.first\.", ".conv1."),
    (r"\.second\.", ".conv2."),
    (r"\.film\.", ".cond_encoder.1."),
    (r"\.shortcut\.", ".residual_conv."),
    (r"\.final\.", ".final_conv.0."),
    (r"\.head\.", ".final_conv.1."),
)
# LeRobot keeps torchvision's children in a Sequential.
_BACKBONE_PLACES = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}


class DiffusionAdapter(Adapter):
    older_names = ((r"\._orig_mod\.", "."),)
    pointwise: ClassVar = {"heatmaps.weight": 2, "unet.head.weight": 1}
    unused = (".pool.pos_grid",)
    idle_fields = ("dtype", "optimizer_fused")
    step_fields = RELATIVE_FIELDS
    training_fields = ("loss_type", "training_noise_scale")

    def read_config(self, fields: Json) -> Json:
        if "use_group_norm" in fields:  # a whole config from before this field, which had one encoder
            fields.setdefault("use_separate_rgb_encoder_per_camera", False)
        # Of these two, LeRobot ignores the one that doesn't apply.
        fields.pop("crop_shape" if fields.get("resize_shape") else "crop_ratio", None)
        if {"horizon", "n_obs_steps", "n_action_steps"} <= fields.keys():
            # It executes no more than there are.
            ahead = int(fields["horizon"]) - int(fields["n_obs_steps"]) + 1
            fields["n_action_steps"] = min(int(fields["n_action_steps"]), ahead)
        return fields

    def write_config(self, fields: Json) -> Json:
        # Any other temperature stays, so that LeRobot refuses what it can't do.
        if fields["sampling_temperature"] == 1:
            del fields["sampling_temperature"]
        return fields | {"compile_model": False}  # or LeRobot would look for the U-Net under other names

    def stored_name(self, config: DiffusionConfig, name: str, saved_config: Any = None) -> str:
        if name.startswith("unet."):
            return f"diffusion.{rewrite(name, _UNET_NAMES)}"
        _, index, part, rest = name.split(".", 3)
        if part == "backbone":
            child, rest = torchvision_name(rest).split(".", 1)
            part = f"backbone.{_BACKBONE_PLACES[child]}"
        elif part == "heatmaps":
            part = "pool.nets"
        return f"{_encoder_name(saved_config or config, config.cameras[int(index)])}.{part}.{rest}"

    def our_form(
        self, name: str, tensor: "Tensor", saved_config: DiffusionConfig, config: DiffusionConfig
    ) -> "Tensor":
        if name.endswith("film.weight") and saved_config.cameras != config.cameras:
            places = {column: place for place, column in enumerate(_condition_columns(saved_config))}
            wanted = _condition_columns(config)
            if len(places) == tensor.shape[1] and places.keys() >= set(wanted):
                return tensor[:, [places[column] for column in wanted]]
        return super().our_form(name, tensor, saved_config, config)

    def extra_weights(self, config: DiffusionConfig, weights: Weights) -> Weights:
        from paceline.policies.diffusion.vision import keypoint_grid

        return {
            f"{_encoder_name(config, key)}.pool.pos_grid": keypoint_grid(config) for key in config.cameras
        }

    def is_unused(self, stored: str, saved_config: DiffusionConfig, config: DiffusionConfig) -> bool:
        if encoder := re.match(r"diffusion\.rgb_encoder\.(\d+)\.", stored):
            dropped = [i for i, key in enumerate(saved_config.cameras) if key not in config.cameras]
            if int(encoder[1]) in dropped:
                return True
        return super().is_unused(stored, saved_config, config)


def _encoder_name(config: DiffusionConfig, camera: str) -> str:
    if config.use_separate_rgb_encoder_per_camera:
        # A camera that the checkpoint doesn't know gets a name that it doesn't hold.
        return f"diffusion.rgb_encoder.{config.cameras.index(camera) if camera in config.cameras else camera}"
    return "diffusion.rgb_encoder"


def _condition_columns(config: DiffusionConfig) -> list[tuple[str, int, int, int]]:
    """What each number of the U-Net's condition is: its source, the source's width, the frame and the entry."""
    sources = [("noise level", config.diffusion_step_embed_dim, 0)]
    sources += [
        (*each, frame) for frame in range(config.n_obs_steps) for each in config.condition_widths().items()
    ]
    return [(key, width, frame, entry) for key, width, frame in sources for entry in range(width)]
