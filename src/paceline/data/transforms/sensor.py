"""A camera's troubles: noise, blur and occlusion. Arguments are named as in LeRobot."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.data.transforms.base import Transform, between, pixel_grid, read_range, whole_between


def gaussian_noise(std: Any = (5.0, 25.0)) -> Transform:
    """The deviation is in levels out of 255."""
    levels = read_range(std, lambda most: (0, most), (0, math.inf))

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        noise = _keyed_normal(uniforms[:, 1:], images[0].numel()).view(images.shape)
        return (images + noise * between(levels, uniforms[:, 0]) / 255).clamp_(0, 1)

    return Transform(3, apply)


def _keyed_normal(keys: Tensor, count: int) -> Tensor:
    """(B, count) from a hash of each sample's keys and a counter: too many numbers to draw on the host."""
    words = torch.arange(count, device=keys.device)
    for key in (keys * 2**24).long().split(1, dim=1):
        words = words ^ key
        for _ in range(2):
            words = ((words ^ (words >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return math.sqrt(2) * torch.erfinv(((words >> 9) + 0.5) * 2.0**-22 - 1)


def motion_blur(kernel_size: Any = (3, 11)) -> Transform:
    """The mean along a line of a random odd length and direction."""
    shortest, longest = read_range(kernel_size, within=(1, math.inf))
    radii = read_range((shortest // 2, (longest - 1) // 2))
    reach = int(radii[1])

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        taps = torch.arange(-reach, reach + 1, device=images.device, dtype=images.dtype)
        radius, angle = whole_between(radii, uniforms[:, 0]), between((0, 2 * math.pi), uniforms[:, 1])
        along = taps.view(-1, 1, 1).clamp(-radius, radius)
        hits = ((along * angle.sin()).round() == taps[:, None]) & ((along * angle.cos()).round() == taps)
        kernels = hits.any(dim=2).to(images.dtype)  # (B, 1, K, K)
        # With samples as channels, one grouped convolution gives each its own kernel.
        planes = F.pad(images.flatten(1, 2).transpose(0, 1), [reach] * 4, mode="replicate")
        blurred = F.conv2d(planes, kernels / kernels.sum(dim=(2, 3), keepdim=True), groups=len(images))
        return blurred.transpose(0, 1).reshape(images.shape).clamp_(0, 1)

    return Transform(2, apply)


def coarse_dropout(
    max_holes: int = 8, max_height_frac: float = 0.07, max_width_frac: float = 0.07, fill_value: float = 0.0
) -> Transform:
    """Small filled rectangles."""
    counts = read_range((1, max_holes))
    for share in (max_height_frac, max_width_frac, fill_value):
        read_range(share, within=(0, 1))

    def stretch(axis: Tensor, share: float, uniforms: Tensor) -> Tensor:
        length = between((0, share * len(axis)), uniforms[:, 0]).round().clamp(min=1)
        start = (between((0, 1), uniforms[:, 1]) * (len(axis) - length)).round()
        return (axis >= start) & (axis < start + length)

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        ys, xs = pixel_grid(images)
        count = whole_between(counts, uniforms[:, 0])
        covered = count < 0
        for number, hole in enumerate(uniforms[:, 1:].split(4, dim=1)):
            rows, columns = (
                stretch(ys, max_height_frac, hole[:, :2]),
                stretch(xs, max_width_frac, hole[:, 2:]),
            )
            covered = covered | ((count > number) & rows & columns)
        return images.masked_fill(covered, fill_value)

    return Transform(1 + 4 * int(max_holes), apply)
