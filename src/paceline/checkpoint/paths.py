"""Which checkpoint a path means. No torch."""

import contextlib
from pathlib import Path

from paceline.checkpoint.checksums import CHECKSUMS
from paceline.checkpoint.scoreboard import logged_scoreboard, read_scoreboard
from paceline.config.text import Malformed, read_json
from paceline.errors import UserError
from paceline.metrics import METRICS

LINKS = ("last", "best")
WEIGHTS, AVERAGED_WEIGHTS = "pretrained_model", "pretrained_model_ema"
SCORED = "policy"
"""In each checkpoint, a link to the one of those two that the run scores."""


def step_folders(checkpoints: Path) -> list[Path]:
    """Oldest first. A link counts even if it leads nowhere, as it does while its disk isn't mounted."""
    found = [path for path in checkpoints.glob("[0-9]*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def linked(checkpoints: Path, name: str) -> Path | None:
    """The checkpoint that `last` or `best` stands for, also after a copy that lost the links."""
    link = checkpoints / name
    if link.is_symlink() and link.is_dir():
        return link
    steps = {int(path.name): path for path in step_folders(checkpoints) if path.is_dir()}
    copied = copied_step(link)
    if name == "last":
        step = max([*steps, *([] if copied is None else [copied])], default=None)
    else:
        step = _best_step(link, copied)
    if step in steps:
        return steps[step]
    return link if (link / WEIGHTS).is_dir() else None


def copied_step(checkpoint: Path) -> int | None:
    """The step that a checkpoint holds, whatever its folder is called."""
    with contextlib.suppress(Malformed, ValueError, TypeError, KeyError):
        return int(read_json(checkpoint / "training_state/state.json")["step"])
    return None


def _best_step(link: Path, copied: int | None) -> int | None:
    run = link.absolute().parent.parent
    if (board := read_scoreboard(run)) is None or board.best is None:
        if copied is not None:
            return copied
        with contextlib.suppress(OSError, ValueError):
            return int(link.read_bytes())  # git and zip tools write a link's target into a small file
        board = logged_scoreboard(run)
    return board.best["step"] if board and board.best else None


def through_links(path: Path) -> Path:
    """`path`, with a `last` or `best` in it that is no link any more replaced by the step's folder."""
    for link in (path, *path.parents):
        if link.name in LINKS and step_folders(link.parent):
            checkpoint = linked(link.parent, link.name)
            return checkpoint / path.relative_to(link) if checkpoint else path
    return path


def locate(given: Path) -> Path:
    """The folder of weights that a run, a checkpoint, such a folder or a file in it stands for."""
    path = through_links(given)
    if not path.exists() or (path.name in LINKS and path.is_file()):
        if steps := step_folders(path.parent):
            raise UserError(
                f"{given} doesn't exist, or no longer says which checkpoint it means. Give one, such as "
                f"{steps[-1]}."
            )
        raise UserError(f"{given} doesn't exist. Give a checkpoint, a run's folder or a Hub id (owner/name).")
    path = path.parent if path.is_file() else path
    # Links are resolved, since `last` may move while we read.
    for checkpoint in (linked(path / "checkpoints", "last"), linked(path, "last"), path):
        if checkpoint and (checkpoint / WEIGHTS).is_dir():
            return checkpoint.resolve() / WEIGHTS
    if not (path / "config.json").exists() or (path / METRICS).exists():
        raise UserError(f"{path} holds no saved policy. Give a checkpoint, or a run's folder that has one.")
    # A part of a checkpoint that was moved to another disk stays beside its checksums.
    is_listed = path.name.startswith("pretrained_") and (path.parent / CHECKSUMS).exists()
    return path.parent.resolve() / path.name if is_listed else path.resolve()
