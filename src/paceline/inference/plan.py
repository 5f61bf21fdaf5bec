"""When to ask for the next chunk, and how to join it to the present one. It counts steps, and knows no clock."""

import numpy as np

from paceline.config.evaluation import JOINS
from paceline.errors import UserError
from paceline.inference.chunks import LeftOver

_LONGEST_BLEND = 10


def choose_join(join: str, *, real_time_chunking: bool, frame_by_frame: bool, flag: str = "join") -> str:
    """`join`, with auto resolved, unless the policy can't do it."""
    if join not in JOINS:
        raise UserError(f"{flag}={join} is unknown. Use one of: {', '.join(JOINS)}.")
    if frame_by_frame and join != "wait":
        raise UserError(
            "This policy predicts at every frame, so there is no chunk to run while it computes. "
            f"Use {flag}=wait or, for ACT, turn temporal_ensemble_coeff off."
        )
    if join == "rtc" and not real_time_chunking:
        raise UserError(
            f"{flag}=rtc needs SmolVLA, pi0 or pi0.5, with rtc_config not disabled. Use {flag}=blend."
        )
    return ("rtc" if real_time_chunking else "blend") if join == "auto" else join


class Plan:
    """The actions of one episode from the present step on."""

    def __init__(self, join: str, n_action_steps: int) -> None:
        self._join, self._n_action_steps = join, n_action_steps
        self._actions = np.empty((0, 0), np.float32)
        self.due_in = 0
        """Steps until the next chunk is to be asked for."""

    def __len__(self) -> int:
        return len(self._actions)

    def left_over(self, delay: int) -> LeftOver | None:
        is_guided = self._join == "rtc" and len(self)
        # A copy, since the caller may change an action in place while another thread reads these.
        return LeftOver(self._actions.copy(), min(delay, len(self))) if is_guided else None

    def add(self, chunk: np.ndarray, late: int) -> None:
        """`late` actions have been taken since the observation behind `chunk`, so its first ones are past."""
        if self._join == "wait":
            chunk = chunk[: self._n_action_steps]
            stride = len(chunk)
        else:
            # Half a chunk is the longest latency that chunks can hide one after another.
            stride = max(1, min(self._n_action_steps, len(chunk) // 2))
        fresh = chunk[late:].copy()
        # A blend ends before the next chunk comes, or old chunks would linger in all later ones.
        count = min(len(self), len(fresh), max(stride, late), _LONGEST_BLEND)
        if self._join == "blend" and count:
            share = np.arange(count, 0, -1)[:, None] / (count + 1)
            fresh[:count] += share * (self._actions[:count] - fresh[:count])
        self._actions, self.due_in = fresh, max(0, stride - late)

    def take(self, count: int) -> np.ndarray:
        """The next `count` actions, or all that are left. None is ever given twice."""
        taken, self._actions = self._actions[:count], self._actions[count:]
        self.due_in = max(0, self.due_in - len(taken))
        return taken
