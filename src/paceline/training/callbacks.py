"""A user's code at set points of a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class RunState:
    step: int
    """Updates so far."""
    steps: int
    """Updates in all."""
    rank: int
    folder: Path
    _lend_policy: Callable[[], "nn.Module"]

    @property
    def policy(self) -> "nn.Module":
        """The model in training. Under FSDP its parameters are shards."""
        return self._lend_policy()


class Callback:
    """Override any of these. They run in the ranks' processes, between steps, and may take any time."""

    def on_step(self, run: RunState) -> None:
        """On every rank, after each update and before that step's checkpoint."""

    def on_validation(self, run: RunState, scores: Mapping[str, float]) -> None:
        """On every rank, after a validation or an evaluation in the simulator."""

    def on_log(self, run: RunState, metrics: Mapping[str, float]) -> None:
        """On every rank, with the row that metrics.jsonl has just got."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """On rank 0, once the checkpoint of `run.step` is whole. Training may have gone further by then."""
