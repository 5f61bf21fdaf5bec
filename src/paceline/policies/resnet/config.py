"""The ResNets on offer, and the places and names of their ImageNet weights."""

import re
from dataclasses import dataclass

from paceline.errors import UserError
from paceline.features import Feature

IMAGENET_RESNET18 = "ResNet18_Weights.IMAGENET1K_V1"


@dataclass(frozen=True)
class Architecture:
    blocks: tuple[int, int, int, int]
    bottleneck: bool


RESNETS = {
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3), bottleneck=True),
    "resnet101": Architecture((3, 4, 23, 3), bottleneck=True),
    "resnet152": Architecture((3, 8, 36, 3), bottleneck=True),
}


def weights_source(backbone: str, weights: str) -> str:
    """The Hub repository or file that `weights` names, directly or as torchvision does (IMAGENET1K_V1)."""
    if "/" in weights or weights.endswith(".safetensors"):
        return weights
    tags = {"IMAGENET1K_V1": "tv_in1k", "DEFAULT": "tv_in1k"}
    if RESNETS[backbone].bottleneck:
        tags |= {"IMAGENET1K_V2": "tv2_in1k", "DEFAULT": "tv2_in1k"}
    family = f"ResNet{backbone.removeprefix('resnet')}_Weights."
    version = weights.removeprefix(family)
    if version not in tags:
        raise UserError(
            f"--policy.pretrained_backbone_weights={weights} doesn't exist for {backbone}. "
            f"Use {' or '.join(family + name for name in tags)}, a Hub id, a .safetensors file, or null."
        )
    return f"timm/{backbone}.{tags[version]}"


def torchvision_name(name: str) -> str:
    """What torchvision calls the tensor that our ResNet calls `name`."""
    match = re.fullmatch(
        r"(?:stem\.conv|stages\.(\d)\.(\d+)\.(?:convs\.(\d)|(shortcut)))\.(norm\.)?(\w+)", name
    )
    assert match, name
    stage, block, position, shortcut, is_norm, tensor = match.groups()
    prefix = f"layer{int(stage) + 1}.{block}." if stage else ""
    if shortcut:
        return f"{prefix}downsample.{1 if is_norm else 0}.{tensor}"
    return f"{prefix}{'bn' if is_norm else 'conv'}{int(position or 0) + 1}.{tensor}"


def check_rgb(key: str, camera: Feature) -> None:
    if len(camera.shape) != 3 or camera.shape[0] != 3:
        raise UserError(
            f"{key} has the shape {camera.shape}, and a ResNet reads (3, height, width). "
            "Leave that camera out of the dataset's features."
        )


def feature_map_size(size: tuple[int, ...], *, dilated: bool = False) -> tuple[int, int]:
    """Rows and columns of a ResNet's output for images of `size`."""
    stride = 16 if dilated else 32
    return -(-size[-2] // stride), -(-size[-1] // stride)
