"""Work that each rank does at its own pace, and that a stop request to any one of them ends on all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.engine.signals import ScoringAbandoned
from paceline.engine.world import World
from paceline.eval.pool import Check

T = TypeVar("T")
Stopping = Callable[[], bool]


def on_all_ranks(world: World, work: Callable[[Check], T], stopping: Stopping) -> list[T]:
    """Each rank's result, however long it takes. `work` calls its argument often, which may abandon it."""
    poll = _Poll(world, stopping)
    with world.patient():
        result = work(poll.check)
    poll.wait_for_all()
    return world.gather(result)


class _Poll:
    """Rounds of one question, asked in the background. All ranks see the same answers in the same order."""

    def __init__(self, world: World, stopping: Stopping) -> None:
        self._world, self._stopping = world, stopping
        self._ask(busy=True)

    def check(self) -> None:
        if self._round is None or self._round.is_completed():
            self._anyone_busy()
            self._ask(busy=True)

    def wait_for_all(self) -> None:
        while self._anyone_busy():
            self._ask(busy=False)

    def _ask(self, busy: bool) -> None:
        self._answer = torch.tensor([self._stopping(), busy], dtype=torch.int32)
        self._round: Any = None
        if self._world.size > 1:
            self._round = dist.all_reduce(self._answer, dist.ReduceOp.MAX, async_op=True)

    def _anyone_busy(self) -> bool:
        if self._round is not None:
            self._round.wait()
        stops, busy = self._answer.tolist()
        if stops:
            raise ScoringAbandoned
        return bool(busy)
