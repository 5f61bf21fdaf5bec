"""Work that each rank does at its own pace, and that a stop request to any one of them ends on all."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.distributed.world import World
from paceline.errors import PacelineError, UserError

T = TypeVar("T")
Stopping = Callable[[], bool]
_SHARED = "_is_on_all_ranks"


class ScoringAbandoned(Exception):
    """Raised on all ranks when a stop request has cut an evaluation short."""


def on_all_ranks(world: World, work: Callable[[Callable[[], None]], T], stopping: Stopping) -> list[T]:
    """Each rank's result, however long it takes. `work` calls its argument often, which may abandon it.

    If it fails on one rank it does on all, so that they can still save the run together.
    """
    poll = _Poll(world, stopping)
    result: Any = None
    error = None
    try:
        with world.patient():
            result = work(poll.check)
    except ScoringAbandoned:
        raise
    except Exception as caught:
        error = caught
    poll.wait_for_all()
    if fault := shared_fault(world, error):
        raise fault
    return world.gather(result)


def shared_fault(world: World, own: Exception | None) -> Exception | None:
    """On every rank an error if any has one: its own, or else one that says what the first rank's does."""
    said = None
    if isinstance(own, PacelineError):
        said = (UserError if isinstance(own, UserError) else PacelineError)(str(own))
    elif own is not None:  # which may not pickle
        said = PacelineError("".join(traceback.format_exception(own)).rstrip())
    first = next(filter(None, world.gather(said)), None)
    if fault := own or first:
        vars(fault)[_SHARED] = True
    return fault


def is_shared(error: Exception) -> bool:
    """Whether all ranks are handling this error, and so can still act together."""
    return _SHARED in vars(error)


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
