"""checkpoints/: folders that appear whole or not at all, links and pruning."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from paceline.checkpoint.checksums import CHECKSUMS, checksum
from paceline.checkpoint.paths import LINKS, copied_step, step_folders
from paceline.disk import flush

_UNFINISHED = ".unfinished-"


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"{step:06d}"

    def all(self) -> list[Path]:
        """Oldest first."""
        return step_folders(self.root)

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a folder to fill, which then becomes the step's checkpoint and `last`."""
        final = self.path(step)
        draft = self._hidden(final.name)
        try:
            (draft / CHECKSUMS).parent.mkdir(parents=True)
            yield draft
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            checksums = {path.relative_to(draft).as_posix(): checksum(path) for path in files}
            (draft / CHECKSUMS).write_text(json.dumps({"sha256": checksums}, indent=2) + "\n")
            for path in files:
                # safetensors writes through a temporary file, which only its owner may read.
                with contextlib.suppress(PermissionError):  # on a mount that fixes all modes
                    shutil.copymode(draft / CHECKSUMS, path)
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

    def prune(self, keep: int, spared: Collection[int] = ()) -> None:
        old = self.all()[:-keep] if keep else []
        staying = {path for path in self.all() if path not in old or int(path.name) in spared}
        # What a link that stays leads to must stay too.
        needed = {os.path.realpath(path) for path in (*staying, self.root / "best")}
        for checkpoint in old:
            if os.path.realpath(checkpoint) not in needed:
                # Out of sight first, so that a kill can't leave half a checkpoint under its name.
                remove(checkpoint.rename(self._hidden(checkpoint.name)))

    def sweep(self) -> None:
        """Remove what a killed run left half done."""
        for path in self.root.glob(f"{_UNFINISHED}*"):
            remove(path)

    def adopt_copies(self) -> None:
        """A link that was turned into a copy may be all that there is of its step."""
        for name in LINKS:
            link = self.root / name
            step = None if link.is_symlink() else copied_step(link)
            if step is not None and not os.path.lexists(self.path(step)):
                self.link(name, link.rename(self.path(step)))

    def check_links(self) -> None:
        """Find out now, and not at the first save, whether this file system has symbolic links."""
        probe = self.root.with_name(f"{_UNFINISHED}link")
        probe.unlink(missing_ok=True)
        probe.symlink_to(self.root.name)
        probe.unlink()

    def _hidden(self, name: str) -> Path:
        return self.root / f"{_UNFINISHED}{name}"


def remove(path: Path) -> None:
    """Of a link, only the link: what it leads to lies where someone has put it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def spare_name(path: Path, reason: str) -> Path:
    names = (path.with_name(f"{path.name}.{reason}{n or ''}") for n in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path, reason: str) -> Path:
    return path.rename(spare_name(path, reason))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)
