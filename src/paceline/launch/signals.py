"""Requests to stop, and the death of the launcher."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from paceline.launch.placement import LAUNCHER_PID, find_placement
from paceline.launch.processes import STOP_SIGNALS, die_with

# Read on import, which precedes torch's: a launcher that dies during start-up must not go unnoticed.
_parent = int(os.environ.get(LAUNCHER_PID) or os.getppid())


@contextlib.contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    previous = [signal.signal(number, lambda got, _frame: handle(got)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


class StopRequest:
    """A signal handler that only takes note, so that the step can finish. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._received_at = 0.0

    def __call__(self, number: int) -> None:
        if not self.signal_number:
            self.signal_number, self._received_at = number, time.monotonic()
        # One Ctrl-C arrives twice in quick succession: from the terminal, and from the launcher.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            os._exit(128 + number)


@functools.cache
def die_with_launcher() -> None:
    """An orphan would keep its GPU and the run's lock. Checkpoints are safe against any kill."""
    placement = find_placement()
    # With one process, accelerate dies of a request to stop, and passes it on to nobody.
    die_with(_parent, gently=placement.launcher == "accelerate" and placement.size == 1)
