"""Fills a cache beside the training."""

import threading
from collections.abc import Generator, Iterable

Work = Generator[None, None, None]
"""Yields wherever it may be stopped."""


class Background:
    """A thread for each piece of work."""

    def __init__(self, pieces: Iterable[Work] = ()) -> None:
        self._stop = threading.Event()
        self._threads = [threading.Thread(None, self._run, "cache", (each,), daemon=True) for each in pieces]
        for thread in self._threads:
            thread.start()

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        self._stop.set()
        self.wait()

    def _run(self, work: Work) -> None:
        for _ in work:
            if self._stop.is_set():
                work.close()
