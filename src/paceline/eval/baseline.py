"""What makes an action error readable: each joint's scale, and the actions of a robot that stands still."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.features import ACTION, STATE, Batch, Windows

_CONSTANT = 1e-4
"""Of a joint's magnitude. Normalization takes a smaller deviation for none, too."""
_RATE = re.compile(r"(?<![a-z])(vel|velocity|velocities|qvel|delta|speed|twist)(?![a-z])", re.IGNORECASE)
_FEWEST_TO_TELL_NOISE = 200
ZERO, PREVIOUS, MEDIAN = "zero", "previous action", "median"


class Frames(NamedTuple):
    """One row for each sample; None for what the samples don't hold."""

    action: np.ndarray
    previous_action: np.ndarray | None
    state: np.ndarray | None
    next_state: np.ndarray | None


def around_now(windows: Windows) -> Windows:
    """The same samples as `windows` gives, with all that `Frames` holds and no cameras."""
    state = {STATE: (0, 1)} if STATE in windows.offsets else {}
    return Windows({ACTION: (-1, 0), **state}, windows.drop_last)


def frames_of(batch: Batch, windows: Windows) -> Frames:
    def at(key: str, offset: int) -> np.ndarray | None:
        offsets = windows.offsets.get(key) or (0,)
        if key not in batch or offset not in offsets:
            return None
        values = batch[key].double().numpy()
        return values.reshape(len(values), len(offsets), -1)[:, offsets.index(offset)].copy()

    action = at(ACTION, 0)
    assert action is not None
    return Frames(action, at(ACTION, -1), at(STATE, 0), at(STATE, 1))


@dataclass(frozen=True)
class Baseline:
    scales: np.ndarray
    """Each joint's standard deviation; infinite for one that doesn't count, because it never moves."""
    holds: list[int | str]
    """What each joint is told by a robot that stands still: a column of the state, or one of the names above."""
    medians: np.ndarray

    def error(self, joint_errors: Sequence[float]) -> float:
        """The mean over the joints that move, each in its own standard deviations."""
        return float(np.divide(joint_errors, self.scales).sum() / np.isfinite(self.scales).sum())

    def still(self, frames: Frames) -> np.ndarray:
        """(B, A): the action that each sample's robot would repeat."""
        actions = np.zeros_like(frames.action)
        for joint, hold in enumerate(self.holds):
            if isinstance(hold, int) and frames.state is not None:
                actions[:, joint] = frames.state[:, hold]
            elif hold == PREVIOUS and frames.previous_action is not None:
                actions[:, joint] = frames.previous_action[:, joint]
            elif hold == MEDIAN:
                actions[:, joint] = self.medians[joint]
        return actions


def fit_baseline(parts: Sequence[Frames], joints: Sequence[str]) -> Baseline:
    """The values decide, since datasets name, order and size their states and actions as they please."""
    columns = (None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))
    frames = Frames(*columns)  # type: ignore[arg-type]
    deviations = frames.action.std(0)
    moves = deviations >= _CONSTANT * np.maximum(1, np.abs(frames.action.mean(0)))
    moves &= ~_only_jitters(frames)
    scales = np.where(moves, deviations, np.inf) if moves.any() else np.ones_like(deviations)
    holds = [_hold(frames, joint, name) for joint, name in enumerate(joints)]
    return Baseline(scales, holds, np.median(frames.action, 0))


def _hold(frames: Frames, joint: int, name: str) -> int | str:
    if _RATE.search(name):
        return ZERO
    action = frames.action[:, joint]
    spread, size = np.abs(action - np.median(action)).mean(), np.abs(action).mean()
    if frames.state is not None:
        gaps = np.abs(frames.state - action[:, None]).mean(0)
        if gaps.min() < 0.8 * spread:
            return int(gaps.argmin())  # a target, which that column follows
    centred = size <= 1.25 * spread
    if frames.previous_action is None:
        return ZERO if centred else MEDIAN
    # Without a state to tell them apart, only a delta that varies quickly is known from a position.
    is_rate = frames.state is not None or size <= np.abs(action - frames.previous_action[:, joint]).mean()
    return ZERO if centred and is_rate else PREVIOUS


def _only_jitters(frames: Frames) -> np.ndarray:
    """A joystick at rest gives noise that the robot doesn't follow, and that no policy can predict."""
    action, previous, state, following = frames
    if previous is None or state is None or following is None or len(action) < _FEWEST_TO_TELL_NOISE:
        return np.zeros(action.shape[1], bool)
    persists = np.abs(np.diag(_correlations(action, previous)))
    followed = np.abs(_correlations(action, np.hstack([state, following - state]))).max(1)
    return (persists < 0.2) & (followed < 0.3) & (persists.max() > 0.5)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = (
        (each - each.mean(0)) / np.where(each.std(0), each.std(0), 1) for each in (first, second)
    )
    return first.T @ second / len(first)
