"""Episodes in which a chunk arrives some steps after its observation, as it does on a robot."""

from collections.abc import Callable
from functools import partial

import numpy as np

from paceline.config.evaluation import LatencyConfig
from paceline.config.policy import PolicyConfig
from paceline.inference.agent import Executor, acts_frame_by_frame
from paceline.inference.plan import Plan, choose_join


class LateExecutor(Executor):
    """Does what an `AsyncAgent` would if every chunk took `latency` steps.

    An episode starts once its first chunk is there. Where the agent would wait, the last command is held.
    """

    def __init__(self, config: PolicyConfig, latency: int, join: str) -> None:
        super().__init__(config)
        self._latency, self._waits = latency, join == "wait"
        self._plan = Plan(join, config.n_action_steps)
        self._last: np.ndarray | None = None

    def take(self, chunk: np.ndarray) -> np.ndarray:
        actions: list[np.ndarray] = []
        late = 0
        if self._last is not None:
            actions += list(self._plan.take(self._latency))
            late = len(actions)
            actions += [actions[-1] if actions else self._last] * (self._latency - late)
        self._plan.add(super().take(chunk) if self._waits else chunk, late)
        actions += list(self._plan.take(self._plan.due_in))
        self._last, self.left_over = actions[-1], self._plan.left_over(self._latency)
        return np.array(actions)


def executors(config: PolicyConfig, latency: LatencyConfig) -> Callable[[], Executor]:
    """Makes the executor of each episode. Refuses a join that the policy can't do."""
    join = choose_join(
        latency.join or ("auto" if latency.steps else "wait"),
        real_time_chunking=config.real_time_chunking() is not None,
        frame_by_frame=acts_frame_by_frame(config),
        flag="--latency.join",
    )
    if join == "wait" and not latency.steps:
        return partial(Executor, config)
    return partial(LateExecutor, config, latency.steps, join)
