"""Which checkpoint a path means, and whether its files are the ones that were written. No torch."""

import contextlib
import errno
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from paceline.config.text import Malformed, load_json, read_json
from paceline.errors import UserError
from paceline.tracking.scoreboard import METRICS, logged_scoreboard, read_scoreboard

CHECKSUMS = "training_state/checksums.json"
LINKS = ("last", "best")
WEIGHTS, AVERAGED_WEIGHTS = "pretrained_model", "pretrained_model_ema"
SCORED = "policy"
"""In each checkpoint, a link to the one of those two that the run scores."""
# People set n_action_steps and the like in the first. The others are read only as a --config_path.
_SETTINGS = ("config.json", "train_config.json", "paceline_config.json", "adapter_config.json")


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


def verify_weights(folder: Path) -> None:
    """Refuse weights that fail their checksum. A folder that has left its checkpoint has none."""
    _verify(folder, _holds_weights)


def verify_processors(folder: Path) -> None:
    """The same for the small files beside the weights: processors, statistics and the tokenizer."""
    _verify(folder, lambda path: not _holds_weights(path) and path.name not in _SETTINGS)


def _holds_weights(path: Path) -> bool:
    return path.name.startswith(("model", "adapter_model")) and ".safetensors" in path.name


def _verify(folder: Path, wanted: Callable[[Path], bool]) -> None:
    checkpoint = folder.parent
    if not (checkpoint / CHECKSUMS).exists():
        return
    try:
        damage = find_damage(checkpoint, lambda path: folder in path.parents and wanted(path))
    except OSError as error:
        raise UserError(f"Can't read {error.filename or folder}: {error.strerror}.") from error
    if damage:
        raise UserError(
            f"{checkpoint} is damaged: {damage}. Copy the checkpoint again, or use another.\n"
            f"If you changed it on purpose, copy {folder.name} out of the checkpoint and use that."
        )


def find_damage(checkpoint: Path, wanted: Callable[[Path], bool] = lambda path: True) -> str | None:
    """Raises OSError for what may pass, such as a disk that isn't mounted."""
    if checkpoint.is_symlink() and not checkpoint.exists():
        raise OSError(errno.ENOENT, f"it is a link to {checkpoint.readlink()}, which isn't there")
    try:
        checksums = dict(load_json((checkpoint / CHECKSUMS).read_bytes(), CHECKSUMS)["sha256"])
    except (FileNotFoundError, Malformed, ValueError, TypeError, KeyError):
        return f"{CHECKSUMS} is missing or unreadable"
    for name, expected in checksums.items():
        if not wanted(path := checkpoint / name):
            continue
        if not path.is_file():
            return f"{name} is missing"
        status = path.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if _checksum_once(path.resolve(), version) != expected and not _is_edited_config(path):
            return f"{name} doesn't match its checksum"
    return None


def _is_edited_config(path: Path) -> bool:
    """A resume has its own copy of these settings."""
    with contextlib.suppress(Malformed, TypeError):
        return path.name == "config.json" and "type" in read_json(path)
    return False


@functools.lru_cache(maxsize=256)
def _checksum_once(path: Path, _version: tuple[int, ...]) -> str:
    """One command opens a checkpoint several times, and hashing a large one takes many seconds."""
    return checksum(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
