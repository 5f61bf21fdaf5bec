"""What an agent asks of a policy, in this process or on a server. Nothing here needs torch."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.errors import PacelineError
from paceline.features import Feature, FeatureType


class LeftOver(NamedTuple):
    """What the robot will do if no new chunk comes."""

    actions: np.ndarray
    """(T, A) in the robot's units, from the present step on."""
    delay: int
    """How many of them are expected to pass before the new chunk is there."""


@dataclass(frozen=True)
class Request:
    """All that decides a chunk."""

    frames: Sequence[Mapping[str, Any]]
    """The last `Description.history` raw observations, oldest first."""
    task: Any = None
    seed: int = 0
    step: int = 0
    left_over: LeftOver | None = None


@dataclass(frozen=True)
class Description:
    """What a client needs to know of a policy. Names, shapes and orders are those that were recorded."""

    policy: str
    fps: float | None
    features: dict[str, Feature]
    joints: dict[str, list[str]]
    aliases: dict[str, str]
    """Other names for the features, such as a simulator's."""
    action_dim: int
    n_action_steps: int
    history: int
    """The frames that a prediction reads."""
    frame_by_frame: bool
    """Whether it keeps the state of an episode, and so must be asked at every frame, for one action."""
    real_time_chunking: bool
    reads_task: bool
    tasks: list[str]

    def blank_frame(self) -> dict[str, np.ndarray]:
        return {
            name: np.zeros((*feature.shape[1:], feature.shape[0]), np.uint8)
            if feature.type is FeatureType.VISUAL
            else np.zeros(feature.shape, np.float32)
            for name, feature in self.features.items()
        }


class ChunkSource(Protocol):
    """One client's line to a policy. Requests are answered one at a time, in the background."""

    description: Description

    def submit(self, request: Request) -> "Future[np.ndarray]":
        """The whole chunk (T, A), from the request's step on."""

    def close(self) -> None: ...


class Pending:
    """A chunk that is being computed. One that is overdue closes its source, whose answers can't be trusted now."""

    def __init__(self, source: ChunkSource, request: Request, timeout_s: float | None) -> None:
        self.step, self._source, self._timeout_s = request.step, source, timeout_s
        self._future, self._asked = source.submit(request), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._asked

    @property
    def is_over(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self._future.done() or (self._timeout_s is not None and self.seconds >= self._timeout_s)

    def result(self) -> np.ndarray:
        patience = None if self._timeout_s is None else max(0.0, self._timeout_s - self.seconds)
        if not wait([self._future], patience).done:
            self._source.close()
            raise PacelineError(
                f"The policy has sent no actions for {self._timeout_s:g} s. "
                "Check the server and the network, or raise timeout_s."
            )
        return self._future.result()
