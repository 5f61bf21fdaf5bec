"""A run's folder of downloads, which its ranks on one machine share, and which never exceeds its budget.

A rank pins files before it downloads or reads them, and gets its pin only if all that is pinned then fits.
Other files are deleted as their room is needed. A pin is a list of files that its holders keep locked, so it
ends with them, however they end.
"""

import fcntl
import hashlib
import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from paceline.disk import flush
from paceline.errors import UserError

BLOCK = 4096
BUDGET = "--dataset.streaming_byte_budget_gb"

_FOLDER = re.compile(r"[0-9a-f]{32}\.stream")
_PARTIAL, _LABEL = ".partial", ".label"
_WINDOW, _NEXT = "window", "next"
_BYTES_PER_NAME = 128  # in its folder's index, which never shrinks


def footprint(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def in_gb(size: int) -> str:
    """Rounded up to three digits, so that it can be given as a budget."""
    unit = 10 ** max(math.ceil(math.log10(size + 1)) - 3, 0)
    return np.format_float_positional(-(-size // unit) * unit / 1e9, trim="-")


class Store:
    """Thread-safe. The names are all that it may ever hold, and the same on every rank."""

    def __init__(self, parent: Path, run: str, sizes: Mapping[str, int], budget: int) -> None:
        """It takes over what an ended run has left of the same files, and deletes what any other has left."""
        self._names = sorted(sizes)
        self._ids = {name: number for number, name in enumerate(self._names)}
        self._costs = np.array([footprint(sizes[name]) for name in self._names])
        folders = {
            each for last in {name.rpartition("/")[0] for name in sizes} for each in Path(last, "_").parents
        }
        self.budget, self.largest_pin = budget, footprint(4 * len(sizes))
        self.fixed = BLOCK * (len(folders) + 3) + _BYTES_PER_NAME * len(sizes)
        """What folders take, and the files that are pinned for good."""
        self._room = budget - self.fixed
        self._priorities: dict[str, int] = {}

        prefix = _digest(repr(self._names).encode())
        self.folder = parent / f"{prefix}{_digest(os.fsencode(run))}.stream"
        self._pins, self._held = self.folder / "pins", ExitStack()
        with self._writing():
            parent.mkdir(parents=True, exist_ok=True)
            with _locked(parent / "stream.lock"):
                self._sweep(prefix)
                self._pins.mkdir(parents=True, exist_ok=True)
                # `paceline cache` asks the folder's own lock, and other machines on a network disk see a file's.
                self._held.enter_context(_hold(self.folder / "alive"))
                self._held.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH)

    def label(self, text: str) -> None:
        """What `paceline cache` shows for it."""
        with self._writing():
            self.folder.with_suffix(_LABEL).write_text(text)

    def cost(self, names: Iterable[str]) -> int:
        return sum(self._costs.item(self._ids[name]) for name in set(names))

    def reachable(self) -> int:
        """The most that the disk lets this folder grow to."""
        return shutil.disk_usage(self.folder).free + sum(self._present().values())

    def pin(self, names: Collection[str]) -> BinaryIO | None:
        """None while there is no room. Close it to release the files."""
        ids = self._numbered(names)
        return self._pin(f"files-{_digest(ids.tobytes())}", ids)

    def pin_for_good(self, names: Collection[str]) -> BinaryIO | None:
        """None if they can never fit."""
        self.fixed += self.cost(names) + footprint(4 * len(names))
        pin = self.pin(names) if self.fixed <= self.budget else None
        return pin and self._held.enter_context(pin)

    def keep_longer(self, names: Iterable[str], priority: int = 1) -> None:
        """These are deleted only after all files of a lower priority."""
        self._priorities |= dict.fromkeys(names, priority)

    def announce(self, window: int) -> BinaryIO:
        """Until this is closed no later window is pinned, which could take the room that this one needs."""
        with self._writing(), _locked(self.folder / "lock"):
            return _hold(self._pins / f"{_NEXT}-{window}")

    def pin_window(self, window: int, names: Collection[str], limit: int) -> BinaryIO | None:
        """All windows together take at most `limit` bytes."""

        def admits(pins: dict[str, np.ndarray]) -> bool:
            awaited = (int(label.partition("-")[2]) for label in pins if label.startswith(_NEXT))
            windows = [ids for label, ids in pins.items() if label.startswith(_WINDOW)]
            return window <= min(awaited, default=window) and self._cost_of(windows) <= limit

        return self._pin(f"{_WINDOW}-{window}", self._numbered(names), admits)

    def write(self, name: str, chunks: Iterable[bytes]) -> bool:
        """Of a pinned file. False if another rank or thread is writing it."""
        path = self.folder / name
        if path.exists():
            return True
        partial = path.with_name(path.name + _PARTIAL)
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab") as file:
                if not _try_lock(file):
                    return False
                if path.exists():
                    partial.unlink(missing_ok=True)
                    return True
                file.truncate(0)
                file.writelines(chunks)
                file.flush()
                flush(file.fileno())
                partial.rename(path)
        return True

    def close(self) -> None:
        self._held.close()

    def _pin(
        self, label: str, ids: np.ndarray, admits: Callable[[dict[str, np.ndarray]], bool] = lambda pins: True
    ) -> BinaryIO | None:
        with self._writing(), _locked(self.folder / "lock"):
            pins = {}
            for path in self._pins.iterdir():
                if _is_idle(path):
                    path.unlink()
                else:
                    pins[path.name] = np.fromfile(path, np.int32)
            if label not in pins:
                pins[label] = ids
                if not admits(pins) or (spare := self._room - self._cost_of(list(pins.values()))) < 0:
                    return None
                self._keep_within(spare, set(np.concatenate(list(pins.values())).tolist()))
                (self._pins / label).write_bytes(ids.tobytes())
            return _hold(self._pins / label)

    def _numbered(self, names: Collection[str]) -> np.ndarray:
        return np.array(sorted({self._ids[name] for name in names}), np.int32)

    def _cost_of(self, pins: list[np.ndarray]) -> int:
        return int(self._costs[np.unique(np.concatenate(pins))].sum()) + sum(
            footprint(ids.nbytes) for ids in pins
        )

    def _keep_within(self, spare: int, pinned: set[int]) -> None:
        """Delete the oldest files that aren't pinned, until the rest take no more than `spare`."""
        loose = self._present(pinned)
        if (excess := sum(loose.values()) - spare) > 0:
            times = {name: (self.folder / name).stat().st_mtime_ns for name in loose}
            for name in sorted(loose, key=lambda name: (self._priorities.get(name, 0), times[name])):
                (self.folder / name).unlink()
                if (excess := excess - loose[name]) <= 0:
                    return

    def _present(self, but: Collection[int] = ()) -> dict[str, int]:
        """The footprint of each file, whole or not."""
        found, start = {}, len(str(self.folder)) + 1
        for folder, _, files in os.walk(self.folder):
            for name in (f"{folder[start:]}/{file}" for file in files):
                number = self._ids.get(name.removesuffix(_PARTIAL))
                if number is not None and number not in but:
                    with suppress(FileNotFoundError):  # a download has just ended
                        found[name] = footprint((self.folder / name).stat().st_size)
        return found

    def _sweep(self, prefix: str) -> None:
        for other in self.folder.parent.iterdir():
            if _FOLDER.fullmatch(other.name) and other != self.folder:
                with suppress(OSError):  # another user's
                    if not _is_idle(other / "alive"):
                        continue
                    other.with_suffix(_LABEL).unlink(missing_ok=True)
                    if other.name.startswith(prefix) and not self.folder.exists():
                        other.rename(self.folder)
                    else:
                        shutil.rmtree(other)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The stream can't be written to {self.folder.parent} ({error.strerror}). "
                f"Move it with --dataset.cache_dir, or lower {BUDGET}."
            ) from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _hold(path: Path) -> BinaryIO:
    file = path.open("a+b")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_idle(path: Path) -> bool:
    with path.open("ab") as file:
        return _try_lock(file)
