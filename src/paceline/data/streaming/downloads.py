"""Downloads into the store, several at a time. Whoever waits for them can be stopped at any moment."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

from paceline.data.interface import Ranks
from paceline.data.streaming.remote import Cancelled, Garbled, Repo
from paceline.data.streaming.store import Store
from paceline.errors import Interrupted

T = TypeVar("T")
Check = Callable[[], None]
"""Called often during a wait, which it ends by raising."""

POLL_S = 0.02

_CONNECTIONS = 8
_LONGEST_POLL_S = 0.25
_TRIES_IF_GARBLED = 3


class Downloads:
    def __init__(self, store: Store, repos: Mapping[str, Repo], ranks: Ranks) -> None:
        """`repos` are by the name of their folder in the store."""
        self.store, self.ranks, self._repos = store, ranks, repos

    def check_signal(self) -> None:
        if number := self.ranks.stop_signal():
            raise Interrupted(f"Stopped by {signal.Signals(number).name} during a download.", number)

    @contextmanager
    def holding(self, names: Collection[str]) -> Iterator[None]:
        """These files are on disk within the block. Hold no others meanwhile, or there may never be room."""
        with until(lambda: self.store.pin(names), self.check_signal) as pin:
            with self.ranks.patient():
                self.fill(pin, names, self.check_signal)
            yield

    def fill(self, pin: BinaryIO, names: Collection[str], check: Check) -> None:
        """The ranks share the work, since each passes over the files that another is writing."""

        def fetch(name: str, cancelled: threading.Event) -> None:
            folder, _, path = name.partition("/")
            for left in reversed(range(_TRIES_IF_GARBLED)):
                try:
                    self.store.write(name, self._repos[folder].whole(path, cancelled))
                    return
                except Garbled:
                    if not left:
                        raise

        def is_complete() -> bool:
            missing[:] = (name for name in missing if not (self.store.folder / name).exists())
            in_parallel(fetch, missing, check, pin)
            return all((self.store.folder / name).exists() for name in missing)

        missing = sorted(names)
        until(is_complete, check)


def until(attempt: Callable[[], T | None], check: Check) -> T:
    pause_s = POLL_S / 4
    while not (result := attempt()):
        check()
        time.sleep(pause_s := min(1.25 * pause_s, _LONGEST_POLL_S))
    return result


def in_parallel(
    work: Callable[[T, threading.Event], None], jobs: Iterable[T], check: Check, pin: BinaryIO | None = None
) -> None:
    """On daemon threads, since an executor's would hold up the exit until a silent server had timed out.

    A thread that is left behind keeps the `pin`, so that the file which it writes stays within the budget.
    """
    todo, cancelled = deque(jobs), threading.Event()
    errors: list[Exception] = []

    def run(descriptor: int | None) -> None:
        try:
            while not cancelled.is_set():
                try:
                    job = todo.popleft()
                except IndexError:
                    break
                work(job, cancelled)
        except Cancelled:
            pass
        except Exception as error:
            errors.append(error)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    threads = [
        threading.Thread(target=run, args=(pin and os.dup(pin.fileno()),), name="download", daemon=True)
        for _ in range(min(_CONNECTIONS, len(todo)))
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not errors:
                check()
                thread.join(POLL_S)
    finally:
        cancelled.set()
    if errors:
        raise errors[0]
