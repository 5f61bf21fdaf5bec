"""What a transform is, and how several are drawn from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Range = tuple[float, float]


@dataclass(frozen=True)
class Transform:
    uniforms: int
    """How many numbers in [0, 1) a sample needs."""
    apply: Callable[[Tensor, Tensor], Tensor]
    """Images (B, T, 3, H, W) in [0, 1] and those numbers (B, uniforms) -> new images. T shares parameters."""
    on_host: bool = False


def read_range(
    value: Any, of_number: Callable[[float], Range] = lambda x: (x, x), within: Range = (-math.inf, math.inf)
) -> Range:
    """A user's [low, high], or a single number that stands for one."""
    low, high = of_number(float(value)) if isinstance(value, int | float) else map(float, value)
    if not within[0] <= low <= high <= within[1]:
        raise ValueError(f"{value} isn't an ascending range within [{within[0]:g}, {within[1]:g}]")
    return low, high


def around_zero(amount: float) -> Range:
    return -amount, amount


def between(bounds: Range, uniform: Tensor) -> Tensor:
    """Spreads (B,) over a range, shaped to broadcast over images."""
    return (bounds[0] + (bounds[1] - bounds[0]) * uniform).view(-1, 1, 1, 1, 1)


def whole_between(bounds: Range, uniform: Tensor) -> Tensor:
    """Whole numbers, both ends included."""
    return between((bounds[0], bounds[1] + 1), uniform).floor().clamp(max=bounds[1])


def pixel_grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """Row numbers (H, 1) and column numbers (W,)."""
    rows, columns = (torch.arange(n, device=images.device, dtype=images.dtype) for n in images.shape[-2:])
    return rows[:, None], columns


def subset(members: Sequence[Transform], weights: Sequence[float], count: int, shuffled: bool) -> Transform:
    """Applies `count` members, drawn by weight and without replacement; if `shuffled`, in the order drawn."""
    if len(members) == 1:
        return members[0]
    widths = [len(members), *(member.uniforms for member in members)]

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        race, *own = uniforms.split(widths, dim=1)
        # Exponential clocks at these rates ring in the order of successive weighted draws.
        clocks = torch.stack([-torch.log1p(-race[:, i]) / weight for i, weight in enumerate(weights)], dim=1)
        places = clocks.argsort(dim=1, stable=True).argsort(dim=1)
        for chosen in [places == place for place in range(count)] if shuffled else [places < count]:
            for number, member in enumerate(members):
                images = apply_where(chosen[:, number], member, images, own[number])
        return images

    return Transform(sum(widths), apply)


def apply_where(chosen: Tensor, transform: Transform, images: Tensor, uniforms: Tensor) -> Tensor:
    if not can_look_at(chosen):
        return torch.where(chosen.view(-1, 1, 1, 1, 1), transform.apply(images, uniforms), images)
    samples = chosen.nonzero()[:, 0]
    if not len(samples):
        return images
    return images.index_copy(0, samples, transform.apply(images[samples], uniforms[samples]))


def can_look_at(tensor: Tensor) -> bool:
    """Whether reading values back is free. On a GPU it would stall the step."""
    return tensor.is_cpu
