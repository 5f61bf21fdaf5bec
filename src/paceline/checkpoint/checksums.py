"""Whether a checkpoint's files are the ones that were written. No torch."""

import contextlib
import errno
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from paceline.config.text import Malformed, load_json, read_json
from paceline.errors import UserError

CHECKSUMS = "training_state/checksums.json"
# People set n_action_steps and the like in the first. The others are read only as a --config_path.
_SETTINGS = ("config.json", "train_config.json", "paceline_config.json", "adapter_config.json")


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
