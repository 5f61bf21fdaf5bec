"""Any other transform of torchvision, run one sample at a time under that sample's seed."""

from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from paceline.data.transforms.base import Transform
from paceline.errors import UserError


def from_torchvision(kind: str, kwargs: dict[str, Any]) -> Transform | None:
    """None if torchvision has no such transform."""
    if kind == "JPEGCompression":  # LeRobot's name for it
        kind, kwargs = "JPEG", {"quality": (15, 75)} | kwargs
    cls = getattr(v2, kind, None)
    if not isinstance(cls, type) or not issubclass(cls, v2.Transform):
        return None
    if isinstance(mode := kwargs.get("interpolation"), str):
        kwargs = kwargs | {"interpolation": v2.InterpolationMode(mode)}
    transform = cls(**kwargs)

    def apply(images: Tensor, uniforms: Tensor) -> Tensor:
        # As bytes on the host: the form that every transform accepts, and that LeRobot gives them.
        samples, results = (images * 255).round().to("cpu", torch.uint8), []
        with torch.random.fork_rng(devices=[]):
            for sample, (high, low) in zip(samples, uniforms.tolist(), strict=True):
                torch.default_generator.manual_seed(int(high * 2**16) * 2**16 + int(low * 2**16))
                try:
                    results.append(transform(sample))
                except (TypeError, ValueError, RuntimeError) as error:
                    raise UserError(
                        f"The image transform {kind} failed: {error}. Correct its kwargs."
                    ) from None
                if (results[-1].shape, results[-1].dtype) != (sample.shape, sample.dtype):
                    raise UserError(
                        f"The image transform {kind} must leave images as uint8 {list(sample.shape[1:])}, "
                        "which the policy is built for. To resize, use --dataset.image_size."
                    )
        return torch.stack(results).to(images) / 255

    return Transform(2, apply, on_host=True)
