"""The collective timeout. Unlike the backend's own, it names the rank at fault and lets slow work be.

Every rank publishes a pulse, with its position in the step, and reads those of the others. A rank whose
pulse stops is frozen or cut off. If all pulses go on but no position moves, the rank that is furthest
behind keeps the others waiting.
"""

import contextlib
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from paceline.launch.signals import StopRequest

logger = logging.getLogger(__name__)

# After another rank's failure: time to finish the checkpoint that is being written.
_GRACE_S = 20.0


class Pulse(NamedTuple):
    beat: int = 0
    position: int = 0
    activity: str = "start-up"
    patient: bool = False
    host: str = "?"
    stop_signal: int = 0


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self._store, self._rank, self._timeout_s = store, rank, timeout_s
        # Every rank reads every pulse, so large jobs beat more slowly.
        self.interval_s = min(max(0.2, size / 64), timeout_s / 5)
        self._position, self._activity, self._patience = 0, "start-up", 0
        self._pulses = [Pulse()] * size
        self._heard_at = [time.monotonic()] * size
        self._moved_at = time.monotonic()
        self._failure: tuple[int, float] | None = None
        self._closed = threading.Event()
        self.stop = StopRequest()
        # Two threads, since a call to the store never returns while its host is frozen.
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._exchange, self._watch)]
        for thread in self._threads:
            thread.start()

    def advance(self, activity: str) -> None:
        """All ranks pass the same marks in the same order, so their counts tell who is behind."""
        self._position += 1
        self._activity = activity

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        self._patience += 1
        try:
            yield
        finally:
            self._patience -= 1

    def heard_stop(self) -> int:
        """The signal that any rank has got. Unlike a collective, this reaches a rank that is waiting."""
        return max(pulse.stop_signal for pulse in self._pulses)

    def claim_failure(self, exit_code: int) -> int | None:
        """None for the one rank that is to report the failure; for the others, its exit code."""
        if self._failure is not None:
            return self._failure[0]
        claim = f"{exit_code} {self._rank}"
        try:
            first = self._store.compare_set("failure", "", claim).decode()
        except RuntimeError:
            # The store died with rank 0.
            return None if self._rank <= 1 else exit_code
        return None if first == claim else int(first.split()[0])

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(timeout=2)

    def _exchange(self) -> None:
        keys = [f"pulse/{rank}" for rank in range(len(self._pulses))]
        host, beat = socket.gethostname(), 0
        # If the store goes away, all pulses stop, which the other thread notices.
        with contextlib.suppress(RuntimeError):
            for key in keys:
                self._store.compare_set(key, "", json.dumps(Pulse()))
            while not self._closed.is_set():
                beat += 1
                own = Pulse(
                    beat, self._position, self._activity, self._patience > 0, host, self.stop.signal_number
                )
                self._store.set(keys[self._rank], json.dumps(own))
                self._hear([Pulse(*json.loads(bytes(text))) for text in self._store.multi_get(keys)])
                if self._failure is None and self._store.check(["failure"]):
                    exit_code, reporter = map(int, self._store.get("failure").split())
                    if reporter != self._rank:
                        self._failure = exit_code, time.monotonic()
                self._closed.wait(self.interval_s)

    def _hear(self, pulses: list[Pulse]) -> None:
        now = time.monotonic()
        for rank, (old, new) in enumerate(zip(self._pulses, pulses, strict=True)):
            if new.beat != old.beat:
                self._heard_at[rank] = now
            if new.position != old.position or new.patient:
                self._moved_at = now
        self._pulses = pulses

    def _watch(self) -> None:
        woke_at = time.monotonic()
        while not self._closed.wait(self.interval_s):
            now = time.monotonic()
            if now - woke_at > self._timeout_s / 2:
                # This process was itself suspended (Ctrl-Z, scontrol suspend), so it has heard nothing.
                self._heard_at, self._moved_at = [now] * len(self._pulses), now
            woke_at = now
            if self._failure is not None:
                if now - self._failure[1] > _GRACE_S:
                    os._exit(self._failure[0])
            elif verdict := self._verdict(now):
                self._end_job(*verdict)

    def _verdict(self, now: float) -> tuple[str, int] | None:
        """What has gone wrong, and the rank that is to say so."""
        ranks = range(len(self._pulses))
        stalled = now - self._moved_at > self._timeout_s
        # A rank falls silent a moment before or after the last move; either way it is the cause.
        limit_s = self._timeout_s * (0.6 if stalled else 1)
        silent = [rank for rank in ranks if now - self._heard_at[rank] > limit_s]
        if self._rank in silent:
            # Not even our own pulse comes back, so the store's host is the silent one.
            return f"{self._name([0])} stopped answering", 1
        if silent:
            return f"{self._name(silent)} stopped answering", min(set(ranks) - set(silent))
        if stalled:
            last = min(pulse.position for pulse in self._pulses)
            behind = [rank for rank in ranks if self._pulses[rank].position == last]
            return f"{self._name(behind)} made no progress", 0
        return None

    def _name(self, ranks: list[int]) -> str:
        pulse = self._pulses[ranks[0]]
        others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
        return f"rank {ranks[0]} (on {pulse.host}, in {pulse.activity}){others}"

    def _end_job(self, problem: str, reporter: int) -> NoReturn:
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
        logger.debug("Timeout: %s. This rank was at:\n%s", problem, "".join(stack))
        if self._rank == reporter:
            print(
                f"Timeout: {problem} for {self._timeout_s:g} s, so the job ends. Repeat the command to resume.\n"
                "Each rank's log says where it stood. If the work was only slow, raise --parallelism.timeout_s.",
                file=sys.stderr,
                flush=True,
            )
        # The other ranks reach the same verdict, and log their stacks, before they see this one go.
        time.sleep(3 * self.interval_s)
        # The main thread sits in a collective, where no exception can reach it.
        os._exit(1)
