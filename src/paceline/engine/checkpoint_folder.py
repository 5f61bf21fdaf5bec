"""checkpoints/: folders that appear whole or not at all, checksums, links and pruning."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

CHECKSUMS = "training_state/checksums.json"
_UNFINISHED = ".unfinished-"


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"{step:06d}"

    def all(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.root.glob("[0-9]*") if path.name.isdigit() and path.is_dir()]
        return sorted(found, key=lambda path: int(path.name))

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a folder to fill, which then becomes the step's checkpoint and `last`."""
        final = self.path(step)
        draft = self._hidden(final.name)
        try:
            (draft / CHECKSUMS).parent.mkdir(parents=True)
            yield draft
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            checksums = {path.relative_to(draft).as_posix(): _checksum(path) for path in files}
            (draft / CHECKSUMS).write_text(json.dumps(checksums, indent=2) + "\n")
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            draft.rename(final)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self.link("last", final)

    def link(self, name: str, checkpoint: Path) -> None:
        link, draft = self.root / name, self._hidden(name)
        if link.is_symlink() and link.readlink() == Path(checkpoint.name):
            return
        if link.is_dir() and not link.is_symlink():
            # scp -r and cloud drives turn links into copies.
            self.set_aside(link, "copy")
        draft.symlink_to(checkpoint.name)
        draft.replace(link)
        _sync(self.root)

    def prune(self, keep: int) -> None:
        best = (self.root / "best").resolve()
        for checkpoint in self.all()[:-keep] if keep else []:
            if checkpoint.resolve() != best:
                # Out of sight first, so that a kill can't leave half a checkpoint under its name.
                shutil.rmtree(checkpoint.rename(self._hidden(checkpoint.name)))

    def set_aside(self, checkpoint: Path, reason: str) -> Path:
        names = (checkpoint.with_name(f"{checkpoint.name}.{reason}{n or ''}") for n in itertools.count())
        return checkpoint.rename(next(name for name in names if not name.exists()))

    def sweep(self) -> None:
        """Remove what a killed run left half done."""
        for path in self.root.glob(f"{_UNFINISHED}*"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)

    def _hidden(self, name: str) -> Path:
        return self.root / f"{_UNFINISHED}{name}"


def find_damage(checkpoint: Path) -> str | None:
    try:
        checksums = dict(json.loads((checkpoint / CHECKSUMS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        checksums = {}
    if not checksums:
        return f"{CHECKSUMS} is missing or unreadable"
    for name, checksum in checksums.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if _checksum(checkpoint / name) != checksum:
            return f"{name} doesn't match its checksum"
    return None


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
