"""Changes of colour and light. Arguments are named as in torchvision and LeRobot."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.data.transforms.base import (
    Range,
    Transform,
    around_zero,
    between,
    pixel_grid,
    read_range,
    subset,
    whole_between,
)

_POSITIVE = (0.0, math.inf)
# Gains of red and blue against green, as polynomials in 1000 / kelvin; blue's is of its 2.2nd power.
_RED_GAIN = (0.4767, 4.6564, -8.785, 16.7669)
_BLUE_GAIN = (3.7079, -19.4148, -25.5852, 431.7281, -1270.8225, 1289.2984)


def identity() -> Transform:
    return Transform(0, lambda images, _: images)


def color_jitter(
    brightness: Any = None, contrast: Any = None, saturation: Any = None, hue: Any = None
) -> Transform:
    blends = ((_brighten, brightness), (_contrast, contrast), (_saturate, saturation))
    members = [_jitter(blend, read_range(given, _around_one, _POSITIVE)) for blend, given in blends if given]
    if hue:
        members.append(_jitter(_turn_hue, read_range(hue, around_zero, (-0.5, 0.5))))
    return subset(members, [1.0] * len(members), len(members), shuffled=True) if members else identity()


def sharpness_jitter(sharpness: Any) -> Transform:
    return _jitter(_sharpen, read_range(sharpness, _around_one, _POSITIVE))


def gamma_correction(gamma: Any = (0.5, 2.0)) -> Transform:
    low, high = read_range(gamma, lambda g: (min(g, 1 / g), max(g, 1 / g)), (1e-6, math.inf))
    return _jitter(lambda images, exponent: images ** exponent.exp(), (math.log(low), math.log(high)))


def planckian_jitter(temperature: Any = (3000, 15000)) -> Transform:
    """Light from a black body at a random temperature (Zini et al., Planckian Jitter)."""
    kelvins = read_range(temperature, within=(3000, 15000))

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        coldness = 1000 / whole_between(kelvins, uniforms[:, 0])
        red, blue = (
            torch.stack([c * coldness**power for power, c in enumerate(gain)]).sum(0)
            for gain in (_RED_GAIN, _BLUE_GAIN)
        )
        gains = torch.cat([red, torch.ones_like(red), blue.clamp(min=0) ** (1 / 2.2)], dim=2)
        return _brighten(images, gains)

    return Transform(1, apply)


def gaussian_patch_brightness(
    num_patches: Any = (1, 4), sigma_range: Any = (0.05, 0.25), factor_range: Any = (0.4, 1.6)
) -> Transform:
    """Soft spots of light or shade."""
    counts = read_range(num_patches, within=(1, math.inf))
    sigmas, factors = (
        read_range(sigma_range, within=(1e-6, math.inf)),
        read_range(factor_range, within=_POSITIVE),
    )

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        ys, xs = (axis / max(len(axis) - 1, 1) for axis in pixel_grid(images))
        count = whole_between(counts, uniforms[:, 0])
        light = torch.ones_like(count)
        for number, spot in enumerate(uniforms[:, 1:].split(4, dim=1)):
            distance = (ys - between((0, 1), spot[:, 0])) ** 2 + (xs - between((0, 1), spot[:, 1])) ** 2
            falloff = torch.exp(-0.5 * distance / between(sigmas, spot[:, 2]) ** 2)
            light = light * (1 + (count > number) * (between(factors, spot[:, 3]) - 1) * falloff)
        return _brighten(images, light)

    return Transform(1 + 4 * int(counts[1]), apply)


def random_shadow(opacity: Any = (0.3, 0.6)) -> Transform:
    """A darker or lighter upright band, over one to two thirds of the width, with soft edges."""
    opacities = read_range(opacity, within=(0, 1))

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        _, xs = pixel_grid(images)
        width = between((len(xs) / 3, 2 * len(xs) / 3), uniforms[:, 0]).round().clamp(min=1)
        left = (between((0, 1), uniforms[:, 1]) * (len(xs) - width)).round()
        band = ((xs >= left) & (xs < left + width)).to(images.dtype).view(len(images), 1, -1)
        soft = F.interpolate(F.avg_pool1d(band, min(8, *images.shape[-2:])), len(xs), mode="linear")
        change = between(opacities, uniforms[:, 2]) * (2 * whole_between((0, 1), uniforms[:, 3]) - 1)
        return _brighten(images, 1 + change * soft[:, None, None])

    return Transform(4, apply)


def _around_one(amount: float) -> Range:
    return max(0.0, 1 - amount), 1 + amount


def _jitter(change: Callable[[Tensor, Tensor], Tensor], bounds: Range) -> Transform:
    return Transform(1, lambda images, uniforms: change(images, between(bounds, uniforms[:, 0])))


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=2)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _brighten(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp_(0, 1)


def _contrast(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images).mean(dim=(3, 4), keepdim=True), images, factor).clamp_(0, 1)


def _saturate(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(images), images, factor).clamp_(0, 1)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=2)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    # The hue in sixths of a turn, times the chroma.
    lean = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sixths = lean / chroma.clamp(min=1e-12) + 6 * turns
    # A channel is full within one sixth of its own hue, and has lost all the chroma two sixths away.
    opposite = 2 * torch.arange(3, device=images.device).view(3, 1, 1) + 3
    distance = (sixths - opposite).remainder_(6).sub_(3).abs_()
    return torch.addcmul(value, chroma, distance.sub_(1).clamp_(0, 1), value=-1)


def _sharpen(images: Tensor, factor: Tensor) -> Tensor:
    """Away from a 3×3 blur that weighs the centre five times. The border stays as it is."""
    if min(images.shape[-2:]) < 3:
        return images
    inner = images[..., 1:-1, 1:-1]
    across = (images[..., :-2] + images[..., 1:-1]).add_(images[..., 2:])
    blurred = (
        (across[..., :-2, :] + across[..., 1:-1, :]).add_(across[..., 2:, :]).add_(inner, alpha=4).div_(13)
    )
    result = images.clone()
    result[..., 1:-1, 1:-1] = blurred.lerp_(inner, factor).clamp_(0, 1)
    return result
