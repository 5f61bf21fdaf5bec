"""One rank's way through the stream: windows are downloaded in order, ahead of need, and let go once read."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from paceline.data.streaming.downloads import POLL_S, until
from paceline.data.streaming.order import WindowSampler
from paceline.data.streaming.remote import Cancelled
from paceline.data.streaming.shards import Shards

log = logging.getLogger(__name__)

_MOST_WINDOWS = 64
_WORTH_A_NOTICE_BYTES = 100e6


class Reader:
    """Every rank of a machine must have made its reader before any reads. Thread-safe."""

    def __init__(
        self, shards: Shards, order: WindowSampler, limit: int, positions: range, count: int
    ) -> None:
        """This rank reads `count` samples at each of the `positions`. Windows take at most `limit` bytes."""
        self.order, self._shards, self._limit = order, shards, limit
        self._downloads, self._store = shards.downloads, shards.downloads.store
        self._positions, self._count = positions, count
        self._windows = range(order.window_at(positions[0]), order.window_at(positions[-1] + count - 1) + 1)
        self._turn = self._store.announce(self._windows[0])
        self._ready: dict[int, ExitStack] = {}
        self._first_unread, self._read = positions[0], dict[int, int]()
        self._error: Exception | None = None
        self._is_downloading = self.is_closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._fetch, name="stream", daemon=True)

    @contextmanager
    def reading(self, window: int, start: int, stop: int) -> Iterator[None]:
        """Waits for the window, in which these positions lie."""
        with self._changed:
            if self._thread.ident is None and not self.is_closed:
                self._thread.start()
            while window not in self._ready:
                self._check_open()
                if self._error is not None:
                    raise self._error
                self._downloads.check_signal()
                # A download ends or times out. A wait for room might be the wait for a rank that hangs.
                with self._downloads.ranks.patient() if self._is_downloading else nullcontext():
                    self._changed.wait(POLL_S)
        yield
        with self._changed:
            self._read[start] = stop
            while self._first_unread in self._read:
                self._first_unread = self._read.pop(self._first_unread)
                if self._first_unread - self._count in self._positions:
                    self._first_unread += self._positions.step - self._count
            self._release()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
        if self._thread.ident is not None:
            self._thread.join()
        with self._changed:
            self._turn.close()
            self._release()

    def _fetch(self) -> None:
        try:
            for window in self._windows:
                until(lambda: len(self._ready) < _MOST_WINDOWS, self._check_open)
                held = self._download(window)
                with self._changed:
                    self._ready[window] = held
                    self._release()
                    self._changed.notify_all()
            self._turn.close()
        except Exception as error:
            self._error = error

    def _download(self, window: int) -> ExitStack:
        """Closing the result lets the window go."""
        self._check_open()
        shards = self.order.shards_of(window)
        names = self._shards.files_of(shards)
        if window == self._windows[0] and (size := self._store.cost(names)) > _WORTH_A_NOTICE_BYTES:
            log.info("The first step waits for a window of %.1f GB.", size / 1e9)
        with ExitStack() as held:
            pin = until(lambda: self._store.pin_window(window, names, self._limit), self._check_open)
            held.enter_context(pin)
            with self._turn:
                self._turn = self._store.announce(window + 1)
            self._is_downloading = True
            self._downloads.fill(pin, names, self._check_open)
            cameras = []
            for shard in shards:
                self._check_open()
                cameras.append(self._shards.open(shard))
            self._is_downloading = False
            held.callback(cameras.clear)
            return held.pop_all()

    def _release(self) -> None:
        for window in list(self._ready):
            if self.is_closed or self.order.start_of(window + 1) <= self._first_unread:
                self._ready.pop(window).close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise Cancelled
