"""Finds and removes what Paceline has cached, and nothing else.

Each thing is one file or folder, named by 32 hexadecimal digits and its kind. A run that uses it holds a
shared lock on it, and in a folder also on the file `alive`, since other machines see only the locks of files.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from paceline.data.cache.folder import cache_home, held_alone, label_of, remove, written_bytes
from paceline.errors import UserError

KINDS = {
    "frames": "decoded frames",
    "images": "images copied out of Parquet",
    "features": "a VLA's frozen outputs",
    "stream": "files of a streamed dataset",
    "speedups": "the results of trying speed-ups",
}
_FOLDERS = {"stream"}
"""The kinds that are folders."""
_NAME = re.compile(r"([0-9a-f]{32})\.([a-z]+)(\.partial)?")
_MOST_LABEL_BYTES = 1000


@dataclass(frozen=True)
class Cached:
    path: Path
    key: str
    kind: str
    label: str
    written: int
    """The bytes that it takes on disk."""
    size: int
    """Those that it will take when it is full."""
    used_at: float
    obstacle: str
    """Why it can't be cleared now, if it can't."""

    def clear(self) -> str:
        """Returns why it is still there, if it is."""
        try:
            with _taken(self.path) as descriptor:
                if descriptor is None:
                    return _obstacle(self.path) if self.path.exists() else ""
                if not os.path.samestat(os.fstat(descriptor), self.path.lstat()):
                    return "in use"  # a run has just made it anew
                if self.kind in _FOLDERS:
                    shutil.rmtree(self.path)
                remove(self.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            return str(error.strerror).lower()
        return ""


def default_folders() -> list[Path]:
    return [path for path in _children(cache_home()) if path.is_dir()]


def find_cached(folders: Iterable[Path]) -> list[Cached]:
    """Those used last come first."""
    found = []
    for path in (path for folder in folders for path in _children(folder)):
        if not (match := _NAME.fullmatch(path.name)):
            continue
        # Anyone may name a JSON file by a digest, so those are ours only in our own folder.
        kind = path.parent.name if match[2] == "json" and path.parent.parent == cache_home() else match[2]
        if kind in KINDS:
            with suppress(FileNotFoundError):  # evicted meanwhile
                status = path.lstat()
                if (stat.S_ISDIR if kind in _FOLDERS else stat.S_ISREG)(status.st_mode):
                    found.append(_describe(path, match[1], kind, status))
    return sorted(found, key=lambda each: -each.used_at)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"{folder} can't be read: {error.strerror}. Check --dataset.cache_dir.") from None


def _describe(path: Path, key: str, kind: str, status: os.stat_result) -> Cached:
    written, size, label = written_bytes(status), status.st_size, ""
    if kind in _FOLDERS:
        written = size = sum(_written(Path(top, name)) for top, _, names in os.walk(path) for name in names)
    with suppress(OSError), label_of(path).open("rb") as file:
        label = file.read(_MOST_LABEL_BYTES).decode(errors="replace")
    with _taken(path) as descriptor:
        obstacle = _obstacle(path) if descriptor is None else ""
    return Cached(path, key, kind, label or KINDS[kind], written, size, status.st_mtime, obstacle)


@contextmanager
def _taken(path: Path) -> Iterator[int | None]:
    with held_alone(path) as descriptor:
        alive = path / "alive"
        with held_alone(alive) if alive.exists() else nullcontext(descriptor) as inner:
            yield None if inner is None else descriptor


def _written(path: Path) -> int:
    try:
        return written_bytes(path.lstat())
    except OSError:
        return 0


def _obstacle(path: Path) -> str:
    return "in use" if os.access(path, os.W_OK) else "read-only"
