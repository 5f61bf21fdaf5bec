"""What a rollout needs of a simulator. Unlike Gymnasium's, its step neither observes nor renders."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.features import Feature, FeatureType, Observation


@dataclass(frozen=True)
class Description:
    task: str
    features: dict[str, Feature]
    """The observations on offer, and the action."""
    episode_length: int
    fps: float
    can_film: bool = True
    gives_prompts: bool = False
    usual_prompt: str | None = None
    """The task of the public dataset that was recorded here, which is LeRobot's default prompt."""


class Outcome(NamedTuple):
    reward: float
    done: bool
    success: bool | None
    """None if the simulator has no notion of success."""


class Simulator:
    description: Description

    def reset(self, seed: int) -> str | None:
        """Start the episode that `seed` decides, and return its instruction if it has one."""
        raise NotImplementedError

    def step(self, action: np.ndarray) -> Outcome:
        raise NotImplementedError

    def observe(self, keys: Collection[str]) -> Observation:
        """The present values of these features, in arrays that later steps leave alone."""
        raise NotImplementedError

    def film(self) -> np.ndarray:
        """The present frame of the episode's video, uint8 (H, W, 3)."""
        raise NotImplementedError

    def close(self) -> None:
        pass


def camera(height: int, width: int, channels: int = 3) -> Feature:
    return Feature(FeatureType.VISUAL, (channels, height, width))
