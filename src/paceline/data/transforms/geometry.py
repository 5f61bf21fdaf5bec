"""Turning, shifting, scaling and shearing. Arguments are named as in torchvision."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.data.transforms.base import Transform, around_zero, between, pixel_grid, read_range

_INTERPOLATIONS = {0: "nearest", 2: "bilinear", "nearest": "nearest", "bilinear": "bilinear"}


def random_affine(
    degrees: Any, translate: Any = None, scale: Any = None, shear: Any = None, interpolation: Any = "nearest"
) -> Transform:
    angles = read_range(degrees, around_zero)
    reach_x, reach_y = (read_range(share, within=(0, 1))[0] for share in translate or (0, 0))
    scales = read_range(scale or 1, within=(1e-6, math.inf))
    shears = [*around_zero(shear or 0)] if isinstance(shear or 0, int | float) else list(shear)
    shears_x, shears_y = read_range(shears[:2]), read_range(shears[2:] or 0)
    if interpolation not in _INTERPOLATIONS:
        raise ValueError(f"interpolation is nearest or bilinear, not {interpolation}")

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        ys, xs = pixel_grid(images)
        xs = xs - (width - 1) / 2 - between(around_zero(reach_x * width), uniforms[:, 1]).round()
        ys = ys - (height - 1) / 2 - between(around_zero(reach_y * height), uniforms[:, 2]).round()
        turn, zoom = between(angles, uniforms[:, 0]).deg2rad(), between(scales, uniforms[:, 3])
        slant_x = between(shears_x, uniforms[:, 4]).deg2rad().tan()
        slant_y = between(shears_y, uniforms[:, 5]).deg2rad().tan()
        # Each pixel is traced back to its origin: unturned, unscaled, and unsheared along y and then x.
        cos, sin = turn.cos() / zoom, turn.sin() / zoom
        xs, ys = cos * xs + sin * ys, cos * ys - sin * xs
        ys = ys + slant_y * xs
        xs = xs + slant_x * ys
        grid = torch.stack([xs * (2 / width), ys * (2 / height)], dim=-1).view(-1, height, width, 2)
        mode = _INTERPOLATIONS[interpolation]
        return F.grid_sample(images.flatten(1, 2), grid, mode, align_corners=False).view(images.shape)

    return Transform(6, apply)


def random_rotation(degrees: Any, interpolation: Any = "nearest") -> Transform:
    """Anticlockwise, whereas an affine transform's angle is clockwise."""
    low, high = read_range(degrees, around_zero)
    return random_affine((-high, -low), interpolation=interpolation)
