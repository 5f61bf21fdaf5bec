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
            (draft / CHECKSUMS).write_text(json.dumps({"sha256": checksums}, indent=2) + "\n")
            for path in [*draft.rglob("*"), draft]:
                sync(path)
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
            set_aside(link, "copy")
        draft.symlink_to(checkpoint.name)
        draft.replace(link)
        sync(self.root)

    def prune(self, keep: int) -> None:
        best = (self.root / "best").resolve()
        for checkpoint in self.all()[:-keep] if keep else []:
            if checkpoint.resolve() != best:
                # Out of sight first, so that a kill can't leave half a checkpoint under its name.
                shutil.rmtree(checkpoint.rename(self._hidden(checkpoint.name)))

    def sweep(self) -> None:
        """Remove what a killed run left half done."""
        for path in self.root.glob(f"{_UNFINISHED}*"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)

    def check_links(self) -> None:
        """Find out now, and not at the first save, whether this file system has symbolic links."""
        probe = self.root.with_name(f"{_UNFINISHED}link")
        probe.unlink(missing_ok=True)
        probe.symlink_to(self.root.name)
        probe.unlink()

    def _hidden(self, name: str) -> Path:
        return self.root / f"{_UNFINISHED}{name}"


def set_aside(path: Path, reason: str) -> Path:
    names = (path.with_name(f"{path.name}.{reason}{n or ''}") for n in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def find_damage(checkpoint: Path) -> str | None:
    try:
        checksums = dict(json.loads((checkpoint / CHECKSUMS).read_bytes())["sha256"])
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return f"{CHECKSUMS} is missing or unreadable"
    for name, checksum in checksums.items():
        path = checkpoint / name
        if not path.is_file():
            return f"{name} is missing"
        if _checksum(path) != checksum and not _is_edited_config(path):
            return f"{name} doesn't match its checksum"
    return None


def _is_edited_config(path: Path) -> bool:
    """People set n_action_steps and the like in there for deployment. A resume has its own copy of them."""
    with contextlib.suppress(ValueError, TypeError):
        return path.name == "config.json" and "type" in json.loads(path.read_bytes())
    return False


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
