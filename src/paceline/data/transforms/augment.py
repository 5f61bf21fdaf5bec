"""LeRobot's image augmentation, for a whole batch on its device, with random numbers that are passed in."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from paceline.config.dataset import ImageTransformConfig, ImageTransformsConfig
from paceline.data.transforms import colour, geometry, sensor
from paceline.data.transforms.base import Transform, subset
from paceline.errors import UserError
from paceline.features import Batch
from paceline.rng import Draw

log = logging.getLogger(__name__)

BATCHED: dict[str, Callable[..., Transform]] = {
    "Identity": colour.identity,
    "ColorJitter": colour.color_jitter,
    "SharpnessJitter": colour.sharpness_jitter,
    "GammaCorrection": colour.gamma_correction,
    "PlanckianJitter": colour.planckian_jitter,
    "GaussianPatchBrightness": colour.gaussian_patch_brightness,
    "RandomShadow": colour.random_shadow,
    "RandomAffine": geometry.random_affine,
    "RandomRotation": geometry.random_rotation,
    "GaussianNoise": sensor.gaussian_noise,
    "MotionBlur": sensor.motion_blur,
    "CoarseDropout": sensor.coarse_dropout,
}
_CPU_CHUNK_VALUES = 2**20


class Augmenter:
    """Each camera of each sample draws its own transforms, which all the frames of its window share."""

    def __init__(self, config: ImageTransformsConfig, cameras: Iterable[str]) -> None:
        active = {name: entry for name, entry in config.tfs.items() if config.enable and entry.weight > 0}
        members = [_build(name, entry) for name, entry in active.items()]
        count = min(config.max_num_transforms, len(members))
        self._cameras = list(cameras) if count else []
        self.on_host = [
            name for name, member in zip(active, members, strict=True) if member.on_host and count
        ]
        """The names of the transforms that take images back to the host."""
        self._transform = subset(members, [e.weight for e in active.values()], count, config.random_order)

    def draws(self) -> dict[str, Draw]:
        shape = (self._transform.uniforms,)
        return {f"augment.{camera}": Draw("uniform", shape) for camera in self._cameras}

    def __call__(self, batch: Batch, draws: Mapping[str, Tensor]) -> Batch:
        """Images (B, 3, H, W) or (B, T, 3, H, W) come out as float32 in [0, 1]."""
        return batch | {key: self._augment(batch[key], draws[f"augment.{key}"]) for key in self._cameras}

    def _augment(self, raw: Tensor, uniforms: Tensor) -> Tensor:
        windows = raw if raw.ndim == 5 else raw[:, None]
        # A CPU is bound by memory here, so it takes as many samples at a time as stay in its cache.
        size = max(1, _CPU_CHUNK_VALUES // windows[0].numel()) if raw.is_cpu else len(raw)
        results = []
        for chunk, own in zip(windows.split(size), uniforms.split(size), strict=True):
            images = chunk.contiguous()
            results.append(self._transform.apply(images / 255 if raw.dtype == torch.uint8 else images, own))
        return (results[0] if len(results) == 1 else torch.cat(results)).reshape(raw.shape)


def _build(name: str, entry: ImageTransformConfig) -> Transform:
    flag = f"--dataset.image_transforms.tfs: {name}"
    batched = BATCHED.get(entry.type)
    try:
        if batched and set(entry.kwargs) <= set(inspect.signature(batched).parameters):
            return batched(**entry.kwargs)
        from paceline.data.transforms.single import from_torchvision

        if transform := from_torchvision(entry.type, entry.kwargs):
            log.info("The image transform %s (%s) runs on the CPU, one image at a time.", name, entry.type)
            return transform
        if batched:
            return batched(**entry.kwargs)  # raises, naming the unknown argument
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{flag} has unusable kwargs: {str(error).rstrip('.')}. Correct them.") from None
    raise UserError(
        f"{flag} has the unknown type {entry.type}. Use a class of torchvision.transforms.v2, "
        f"JPEGCompression, or one of: {', '.join(BATCHED)}."
    )
