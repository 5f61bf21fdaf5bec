"""From a user's own items to the policy's features: renamed, joined, reordered and resized, as a checkpoint says."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UserError
from paceline.features import ACTION, Batch, pad_key
from paceline.formatting import abridge
from paceline.robot import Origin, Robot


def robot_of(batch: Any, base: Robot, typed: Mapping[str, str]) -> Robot:
    """The robot that gives items like those in `batch`. What `typed` doesn't rename is read as it was for `base`."""
    names = [*batch] if isinstance(batch, Mapping) else []
    keys = [*base.made, *(typed.get(name, name) for name in names)]
    reading, *_ = base.readings(names, [*dict.fromkeys(keys)], typed)
    if ACTION not in reading:
        found = f"have {abridge(batch)}" if isinstance(batch, Mapping) else "are no dicts"
        raise UserError(
            f'This policy needs items that are dicts with "{ACTION}" and "observation.…", and these '
            f"{found}. Rename them, or pass a plain nn.Module as policy=, which takes any items."
        )
    # A part of a joined vector is no feature of its own.
    parts = {name for origin in reading.values() if len(origin.columns) > 1 for name in origin.columns}
    recording = {
        key: _measured(key, origin, batch)
        for key, origin in reading.items()
        if len(origin.columns) > 1 or not parts & origin.columns.keys()
    }
    return Robot(base.fps, base.image_size, {}, (recording,), base.renames_beside(names, typed))


def translate(batch: Mapping[str, Any], robot: Robot) -> Batch:
    (recording,) = robot.recordings
    made: Batch = {}
    for key, origin in recording.items():
        parts = [batch[name] for name in origin.columns if name in batch]
        if len(parts) < len(origin.columns):
            continue  # held-out items need only what the policy reads, which is checked later
        values = parts[0] if len(parts) == 1 else _joined(key, origin, parts)
        if robot.image_size and _is_camera(key, values):
            values = _resized(values, robot.image_size)
        made[key] = values if origin.order is None else values[..., list(origin.order)]
    for key, origin in recording.items():
        if (padding := pad_key(next(iter(origin.columns)))) in batch:
            made[pad_key(key)] = batch[padding]
    return made


def _measured(key: str, origin: Origin, batch: Mapping[str, Any]) -> Origin:
    shapes = {
        name: tuple(value.shape[1:][-3 if _is_camera(key, value) else -1 :])
        if isinstance(value := batch[name], Tensor)
        else None
        for name in origin.columns
    }
    size = sum(shape[-1] for shape in shapes.values() if shape)
    return replace(
        origin, columns=shapes, joints=(), order=origin.order if size == len(origin.order or ()) else None
    )


def _is_camera(key: str, values: Any) -> bool:
    return key.startswith("observation.image") and isinstance(values, Tensor) and values.ndim >= 4


def _joined(key: str, origin: Origin, parts: list[Tensor]) -> Tensor:
    if not all(origin.columns.values()) or len({part.shape[:-1] for part in parts}) > 1:
        raise UserError(
            f"The checkpoint joins {' + '.join(origin.columns)} into {key}. "
            "Return each as a tensor whose last axis is its joints, with the same frames."
        )
    return torch.cat(parts, -1)


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[-2:] == size or images.shape[-3] != 3:  # the latter is refused with its shape
        return images
    resized = torch.nn.functional.interpolate(images.flatten(0, -4), size, mode="bilinear", antialias=True)
    return resized.unflatten(0, images.shape[:-3])
