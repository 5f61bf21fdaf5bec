"""What rollouts, validation and the agent need of a policy that is ready to act."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.features import Batch, Observation
from paceline.inference.chunks import LeftOver
from paceline.policies.interface import Draws, Policy
from paceline.policies.processor import Processor

Autocast = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Situation:
    """All that decides a prediction."""

    history: Sequence[Observation]
    """The last `history_depth` frames, oldest first, under the policy's names."""
    prompt: str
    seed: int
    step: int
    left_over: LeftOver | None = None
    """For real-time chunking, in the policy's order of joints."""


class Predictor(Protocol):
    """A policy with its processor, on one device. It takes raw values and gives the robot's units."""

    policy: Policy
    processor: Processor
    device: torch.device
    autocast: Autocast

    def evaluating(self) -> AbstractContextManager[None]:
        """Predict inside this. Afterwards each module's mode and torch's generators are as they were."""

    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        """A chunk of actions (T, A) for each situation. At one `width`, none depends on the others."""

    def to_device(self, batch: Mapping[str, Any]) -> Batch: ...

    def actions(self, raw_batch: Batch, draws: Draws) -> Tensor:
        """(B, T, A) on the device, from a batch that has been through `on_host` and `to_device`."""

    def with_graphs(self, graphs: bool) -> "Predictor":
        """One that replays each prediction as one CUDA graph. The weights must then stay where they are."""
