"""How a dataset's joints usually move, which is the yardstick for each episode; and when the robot is idle.

Units differ from joint to joint and from robot to robot, so every measure is relative to the joint's own habits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Item = TypeVar("Item")

_SURVEYED_EPISODES = 200
_QUIET_S = 0.5
_STILL_SHARE = 0.03  # of a joint's reach
_FLOOR_SHARE = 0.15  # of the reach of the joints that do the work
_JITTER_SHARE = 0.3
_SHORTEST_TRIM_S = 0.3
_REST_KEPT_S = 0.5  # a policy must still learn to stop


@dataclass(frozen=True, eq=False)
class Take:
    """The rows of one episode."""

    index: int
    task: str
    action: np.ndarray
    state: np.ndarray | None = None
    scene: np.ndarray | None = None
    """The environment's state."""

    def __len__(self) -> int:
        return len(self.action)

    @property
    def joints(self) -> np.ndarray:
        """float64 (frames, joints): the action's, and then the state's."""
        parts = [self.action] if self.state is None else [self.action, self.state]
        return np.nan_to_num(np.hstack(parts), posinf=0, neginf=0).astype(np.float64)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many, evenly spaced."""
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def despiked(values: np.ndarray) -> np.ndarray:
    """Each row is the median of three, so that a glitch of one frame is gone."""
    if len(values) < 3:
        return values
    before, now, after = values[:-2], values[1:-1], values[2:]
    medians = np.maximum(np.minimum(before, now), np.minimum(np.maximum(before, now), after))
    return np.concatenate([medians[:1], medians, medians[-1:]])


def spans(mask: np.ndarray) -> list[tuple[int, int]]:
    """The first place of each stretch of True, and the place after its last."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _floor(reach: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """For the joints of one vector, which mostly share a unit. Radians beside degrees or millimetres don't."""
    large = np.quantile(reach[reach > 0], 0.8, method="lower") if reach.any() else 0
    may_be_radians = (large > 4 * np.pi) & (np.abs(middle) < 2 * np.pi) & (reach > 0.1)
    return np.where(may_be_radians, 0, _FLOOR_SHARE * large)


class Motion:
    """Arrays have an entry for each of `Take.joints`."""

    def __init__(self, takes: Sequence[Take], fps: float) -> None:
        self.fps = fps
        self.surveyed = spread(takes, _SURVEYED_EPISODES)
        self.n_actions, self.has_state = takes[0].action.shape[1], takes[0].state is not None
        ranges, quiet, size = [], [], self.frames(_QUIET_S, 3)
        for take in self.surveyed:
            joints = despiked(take.joints)
            ranges.append(np.ptp(joints, axis=0))
            if len(joints) > 2 * size:
                windows = sliding_window_view(joints, size, axis=0)[:: max(1, len(joints) // 100)]
                quiet.append(np.ptp(windows, axis=-1))
        self.reach: np.ndarray = np.quantile(ranges, 0.9, axis=0)
        """How far the joint goes in an episode that uses it."""
        parts = np.split(np.arange(len(self.reach)), [self.n_actions])
        self.floor = np.concatenate([_floor(self.reach[part], self.middle[part]) for part in parts])
        self.scale: np.ndarray = np.maximum(np.maximum(self.reach, self.floor), 1e-9)
        """The reach, or more for a joint that hardly moves, whose every twitch would otherwise seem vast."""
        noise = 3 * np.quantile(np.concatenate(quiet), 0.1, axis=0) if quiet else 0 * self.reach
        is_restless = (noise > _JITTER_SHARE * self.reach) & (self.reach < 2 * self.floor)
        self.jitters: np.ndarray = is_restless | (self.reach < self.floor / 10)
        """It shows only its sensor's noise: it moves little and never settles, or next to nothing at all."""
        slack = np.where(self.jitters, 2 * self.reach, np.minimum(noise, 3 * _STILL_SHARE * self.scale))
        self.tolerance: np.ndarray = np.maximum(slack, _STILL_SHARE * self.scale)
        """How far it may stray while the robot is at rest."""

    def frames(self, seconds: float, least: int = 1) -> int:
        return max(least, round(seconds * self.fps))

    def active(self, take: Take) -> tuple[int, int]:
        """The frame at which the robot sets off, and the one from which it rests. (0, 0) if it never moves."""
        joints = despiked(take.joints) / self.tolerance
        if len(take) < 5:  # too few to tell a move from a glitch
            return 0, len(take)
        first = self._resting(joints)
        if first == len(take):
            return 0, 0
        return first, max(first + 1, len(take) - self._resting(joints[::-1]))

    def trimmed(self, take: Take) -> tuple[int, int]:
        """The frames that --dataset.trim_idle keeps: the first, and the one after the last."""
        first, end = self.active(take)
        if not end:
            return 0, 0
        first *= first >= self.frames(_SHORTEST_TRIM_S, 3)
        return first, min(len(take), end + self.frames(_REST_KEPT_S))

    @cached_property
    def middle(self) -> np.ndarray:
        return np.median([np.median(take.joints, axis=0) for take in self.surveyed], axis=0)

    @cached_property
    def centred(self) -> np.ndarray:
        """The joint is mostly near zero, as a velocity or a delta is."""
        return np.abs(self.middle) <= 0.15 * self.reach

    def _resting(self, joints: np.ndarray) -> int:
        """For how many frames these stay at their first values. They are in units of the tolerance."""
        # With no state to show it, a steady command other than zero may be a steady motion.
        rest = joints[0] if self.has_state else np.where(self.centred, 0, joints[0])
        distance = np.abs(joints - rest)
        if not (beyond := (distance > 1).any(axis=1)).any():
            return len(joints)
        frame = int(beyond.argmax())
        # A gentle start lies within the tolerance for a while: follow it back to where it began.
        leader = distance[:, distance[frame].argmax()]
        while frame > 1 and 0.05 < leader[frame - 1] < leader[frame]:
            frame -= 1
        return frame
