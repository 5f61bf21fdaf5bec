"""What can be wrong with a demonstration that is nonetheless fit to be read."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Remedy = Literal["trim", "skip_frames", "lower_weight", "exclude", "drop_camera", "none"]


class Kind(NamedTuple):
    title: str
    harm: float
    """What it adds to an episode's rank, if it lasts throughout."""


KINDS = {
    "swapped_camera": Kind("Swapped camera", 10),
    "black_camera": Kind("Black camera", 9),
    "frozen_camera": Kind("Frozen camera", 9),
    "lag": Kind("Lag", 7),
    "jump": Kind("Jump", 8),
    "saturation": Kind("Saturation", 5),
    "duplicate": Kind("Duplicate", 3),
    "odd_length": Kind("Odd length", 3),
    "odd_path": Kind("Odd path", 3),
    "idle_start": Kind("Idle start", 3),
    "idle_end": Kind("Idle end", 2),
}


@dataclass(frozen=True)
class Flaw:
    kind: str
    episode: int | None
    """None if it is the whole dataset's."""
    first: int
    end: int
    """The frame after its last."""
    message: str
    remedy: Remedy
    joint: int | None = None
    """Its place among `Take.joints`."""
    camera: str | None = None
