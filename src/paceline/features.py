"""The vocabulary that data, policies and simulators share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np

ACTION = "action"
STATE = "observation.state"
ENV_STATE = "observation.environment_state"
TASK = "task"
SAMPLE_WEIGHT = "sample_weight"
"""In a training batch under --sample_weighting: (B,), what each sample's mean loss is multiplied by."""
LEAF, STRUCTURE = "item.leaf.", "item.structure"
"""A batch of a plain module's own data travels flat: its leaves are numbered, beside how they nest."""

Batch: TypeAlias = dict[str, Any]
"""Tensors by feature key, with the batch axis first, and `task`, a list of strings.

A raw batch holds vectors as float32 in the robot's units and images as uint8 (..., C, H, W), with any strides.
"""

Observation: TypeAlias = "dict[str, np.ndarray]"
"""By feature key: vectors in the robot's units, and images as uint8 (H, W, C)."""

Stats: TypeAlias = "dict[str, dict[str, np.ndarray]]"
"""Feature key -> statistic (`mean`, `std`, `q01`…) -> values. An image's are (C, 1, 1), in [0, 1]."""


class FeatureType(StrEnum):
    STATE = "STATE"
    VISUAL = "VISUAL"
    ENV = "ENV"
    ACTION = "ACTION"
    REWARD = "REWARD"
    LANGUAGE = "LANGUAGE"


@dataclass(frozen=True)
class Feature:
    type: FeatureType
    shape: tuple[int, ...]  # (C, H, W) for an image


@dataclass(frozen=True)
class Windows:
    """What one sample holds, around the frame that anchors it."""

    offsets: Mapping[str, tuple[int, ...] | None]
    """The features to load. Frame offsets give a time axis and a padding mask; None gives the anchor alone."""

    drop_last: int = 0
    """This many frames at the end of each episode anchor no sample."""


def vector_type(key: str) -> FeatureType:
    return {ACTION: FeatureType.ACTION, ENV_STATE: FeatureType.ENV}.get(key, FeatureType.STATE)


def pad_key(key: str) -> str:
    """The key of the boolean (B, T) mask that flags the entries of a window that lie outside the episode."""
    return f"{key}_is_pad"
