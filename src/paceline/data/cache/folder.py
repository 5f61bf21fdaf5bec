"""A folder of decoded frames that stays within a budget, and that any number of runs can share.

Entries are made and resized under the folder's lock. A reader holds a shared lock on its entry, which keeps
that from being evicted, resized or cleared, and dies with it. An entry is a sparse file that fills as runs go
on, and counts at its full size from the start.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from paceline.disk import flush

if TYPE_CHECKING:
    from filelock import BaseFileLock

FRAMES = "frames"
"""The default folder, in `cache_home`."""

_ENTRY = re.compile(r"[0-9a-f]{32}\.(frames|images|features)(\.partial)?")
_BLOCK_BYTES = 512


class NotCached(Exception):
    """The reason, which completes "not cached, because …"."""


class _Entry(NamedTuple):
    path: Path
    size: int
    written: int
    is_idle: bool


def cache_home() -> Path:
    """Where all of Paceline's caches are by default, each kind in a folder of its own."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "paceline"


class Cache:
    def __init__(self, folder: str | None, budget_gb: float, share: float = 1) -> None:
        """`share` is the part of the room that the frames opened through this object may take."""
        self.folder = Path(folder).expanduser() if folder else cache_home() / FRAMES
        self.budget, self._share = budget_gb * 1e9, share

    def check_fits(self, size: int) -> None:
        if size > self.budget:
            raise NotCached(f"{size / 1e9:.3g} GB is over {self._flag}")

    def open(self, name: str, size: int, build: Callable[[int], object] | None = None) -> BinaryIO:
        """The entry, writable if that is allowed. A new one holds what `build` writes. Close it to release it."""
        from filelock import Timeout

        path = self.folder / name
        with self._explained():
            if entry := _hold(path, size):
                # The budget may be lower than it was. Whoever has the lock is already making room.
                with suppress(Timeout, OSError), self._lock.acquire(blocking=False):
                    self._evict(lambda others: self._room_in_budget(others) >= 0)
                return entry
            self.check_fits(size)
            with self.locked():
                return _hold(path, size) or self._build(path, size, build)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Re-entrant. Raises NotCached if the folder can't be written."""
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock:
                yield

    def room(self) -> tuple[float, str]:
        """The bytes that there are beside the entries in use, and why no more."""
        entries = self._entries()
        busy = [entry for entry in entries if not entry.is_idle]
        in_budget = self._room_in_budget(busy)
        on_disk = self._room_on_disk(busy, [entry for entry in entries if entry.is_idle])
        if on_disk < in_budget:
            reason = f"no more fits in half of the free disk of {self.folder}; --dataset.cache_dir moves it"
        else:
            reason = f"frames in use fill {self._flag}" if busy else f"no more fits in {self._flag}"
        return max(0, min(in_budget, on_disk)) * self._share, reason

    def make_room(self, size: int, own: Collection[str] = ()) -> None:
        """For the idle or absent entries `own` to have this size together, which `room` must allow."""
        reused = [entry for entry in self._entries() if entry.path.name in own]

        def fits(others: list[_Entry]) -> bool:
            busy = [entry for entry in others if not entry.is_idle]
            return size <= min(self._room_in_budget(others), self._room_on_disk(busy, reused))

        self._evict(fits, own)

    def label(self, name: str, text: str) -> None:
        """For `paceline cache` to show."""
        with suppress(OSError):
            if not (path := label_of(self.folder / name)).exists():
                path.write_bytes(os.fsencode(text))

    @property
    def _flag(self) -> str:
        return f"--dataset.cache_gb={self.budget / 1e9:g}"

    @cached_property
    def _lock(self) -> "BaseFileLock":
        from filelock import FileLock

        return FileLock(self.folder / "lock")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NotCached(self.trouble(error)) from None

    def trouble(self, error: OSError) -> str:
        problem = "is on a full disk" if is_full(error) else f"can't be used ({error.strerror})"
        return f"{self.folder} {problem}; --dataset.cache_dir moves it"

    def _build(self, path: Path, size: int, build: Callable[[int], object] | None) -> BinaryIO:
        path.unlink(missing_ok=True)
        room, reason = self.room()
        if size > room:
            raise NotCached(f"it needs {size / 1e9:.3g} GB, and {reason}")
        self.make_room(size)
        partial = path.with_name(f"{path.name}.partial")
        try:
            with partial.open("wb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                file.truncate(size)
                if build:
                    build(file.fileno())
                    flush(file.fileno())
                partial.rename(path)
                entry = _hold(path, size)
        finally:
            partial.unlink(missing_ok=True)
        if entry is None:
            raise NotCached(f"{path} was removed as soon as it was built")
        return entry

    def _entries(self) -> list[_Entry]:
        """Those used longest ago come first."""
        found = []
        for path in self.folder.iterdir():
            if _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):  # cleared meanwhile
                    status = path.stat()
                    entry = _Entry(path, status.st_size, written_bytes(status), is_idle(path))
                    found.append((status.st_mtime_ns, entry))
        return [entry for _, entry in sorted(found)]

    def _room_in_budget(self, staying: list[_Entry]) -> float:
        return self.budget - sum(entry.size for entry in staying)

    def _room_on_disk(self, filling: list[_Entry], freed: list[_Entry]) -> float:
        """Checkpoints may need the same disk."""
        free = shutil.disk_usage(self.folder).free + sum(entry.written for entry in freed)
        return free / 2 - sum(entry.size - entry.written for entry in filling)

    def _evict(self, fits: Callable[[list[_Entry]], bool], own: Collection[str] = ()) -> None:
        """Killed builds, and then idle entries until `fits` is content with those that are left."""
        others = [entry for entry in self._entries() if entry.path.name not in own]
        for entry in sorted(others, key=lambda entry: entry.path.suffix != ".partial"):
            if entry.is_idle and (entry.path.suffix == ".partial" or not fits(others)):
                remove(entry.path)
                others.remove(entry)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def label_of(entry: Path) -> Path:
    return entry.with_suffix(".label")


def remove(entry: Path) -> None:
    entry.unlink(missing_ok=True)
    label_of(entry).unlink(missing_ok=True)


def written_bytes(status: os.stat_result) -> int:
    """What a sparse file takes on disk."""
    return min(status.st_size, status.st_blocks * _BLOCK_BYTES)


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    """Unlike a store into a memory map, this reports a full disk as an error and not as SIGBUS."""
    while content:
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


@contextmanager
def held_alone(path: Path) -> Iterator[int | None]:
    """A descriptor of this file or folder, which no run can take meanwhile. None if it is in use or read-only."""
    descriptor = None
    try:
        try:
            # On NFS, an exclusive lock needs a file that is open for writing.
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield None
        else:
            yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_idle(path: Path) -> bool:
    with held_alone(path) as descriptor:
        return descriptor is not None


def _hold(path: Path, size: int) -> BinaryIO | None:
    file: BinaryIO
    try:
        file = path.open("r+b")
    except FileNotFoundError:
        return None
    except OSError:  # another user's entry, or a read-only disk
        file = path.open("rb")
    fcntl.flock(file, fcntl.LOCK_SH)
    status = os.fstat(file.fileno())
    if status.st_size != size or not status.st_nlink:
        file.close()
        return None
    with suppress(OSError):
        os.utime(file.fileno())
    return file
