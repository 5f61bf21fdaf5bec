"""A folder of decoded frames that stays within a budget, and that any number of runs can share.

An entry gets its name only once it is whole and synced. One builder works at a time, under the folder's
lock. A reader holds a shared lock on its entry, which keeps that from being evicted, and dies with it.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_ENTRY = re.compile(r"[0-9a-f]{32}\.(frames|images|features)(\.partial)?")


class NotCached(Exception):
    """The reason, which completes "not cached, because …"."""


class Cache:
    def __init__(self, folder: str | None, budget_gb: float) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.folder = Path(folder or home / "paceline" / "frames").expanduser()
        self.budget = budget_gb * 1e9

    def check_fits(self, size: int) -> None:
        if size > self.budget:
            raise NotCached(f"{size / 1e9:.3g} GB is over --dataset.cache_gb={self.budget / 1e9:g}")

    def open(self, name: str, size: int, build: Callable[[int], object]) -> BinaryIO:
        """The entry, which `build` writes to a descriptor unless it is there. Close it to release it."""
        from filelock import FileLock, Timeout

        self.check_fits(size)
        path = self.folder / name
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            if entry := _hold(path, size):
                # The budget may be lower than it was. Whoever has the lock is already making room.
                with suppress(Timeout, NotCached, OSError), lock.acquire(blocking=False):
                    self._make_room(0)
                return entry
            with lock:
                return _hold(path, size) or self._build(path, size, build)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            problem = "is on a full disk" if full else f"can't be used ({error.strerror})"
            raise NotCached(f"{self.folder} {problem}; --dataset.cache_dir moves it") from None

    def _build(self, path: Path, size: int, build: Callable[[int], object]) -> BinaryIO:
        path.unlink(missing_ok=True)
        self._make_room(size)
        free = shutil.disk_usage(self.folder).free
        if size > free / 2:  # checkpoints may need the same disk
            raise NotCached(
                f"{size / 1e9:.3g} GB is over half of the {free / 1e9:.3g} GB that are free in "
                f"{self.folder}; --dataset.cache_dir moves it"
            )
        partial = path.with_name(f"{path.name}.partial")
        try:
            with partial.open("wb") as file:
                file.truncate(size)
                build(file.fileno())
                os.fsync(file.fileno())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        entry = _hold(path, size)
        if entry is None:
            raise NotCached(f"{path} was removed as soon as it was built")
        return entry

    def _make_room(self, size: int) -> None:
        """Remove killed builds, and then the entries used longest ago, but none in vain."""
        entries = [path for path in self.folder.iterdir() if _ENTRY.fullmatch(path.name)]
        for path in entries:
            if path.suffix == ".partial":
                path.unlink()
        whole = sorted((p for p in entries if p.suffix != ".partial"), key=lambda p: p.stat().st_mtime_ns)
        excess = sum(path.stat().st_size for path in whole) + size - self.budget
        victims = []
        for path in whole:
            if excess > 0 and _is_idle(path):
                victims.append(path)
                excess -= path.stat().st_size
        if excess <= 0 or not size:
            for path in victims:
                path.unlink()
        if excess > 0:
            raise NotCached(f"frames in use fill --dataset.cache_gb={self.budget / 1e9:g}")


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    """Unlike a store into a memory map, this reports a full disk as an error and not as SIGBUS."""
    while content:
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def _hold(path: Path, size: int) -> BinaryIO | None:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    fcntl.flock(file, fcntl.LOCK_SH)
    if os.fstat(file.fileno()).st_size != size:
        file.close()
        return None
    with suppress(PermissionError):  # another user's entry
        os.utime(file.fileno())
    return file


def _is_idle(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
