"""A run's folder: its name, its lock, and the checkpoint that it resumes from."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from paceline.config.train import TrainConfig
from paceline.engine.checkpoint_folder import CheckpointFolder, set_aside, sync
from paceline.engine.start import output_folder
from paceline.errors import UserError
from paceline.tracking.metrics_file import rewind_metrics

logger = logging.getLogger(__name__)

CONFIG, METRICS, CHECKPOINTS = "config.json", "metrics.jsonl", "checkpoints"
_EVAL, _VALIDATION = _SCORES = "eval", "validation"

# Long enough for the ranks of a killed launcher to notice, and go.
_LOCK_WAIT_S = 3


def choose_folder(config: TrainConfig) -> contextlib.AbstractContextManager[Path]:
    if not config.output_dir and config.resume:
        raise UserError(
            "--resume=true needs a run. Add --output_dir=RUN or --config_path=…/train_config.json."
        )
    if not config.output_dir and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("torchrun's restarts need a fixed folder to resume from. Add --output_dir.")
    return output_folder(config, "train")


def rollouts_folder(folder: Path, step: int) -> Path:
    return folder / _EVAL / f"step_{step:06d}"


def validation_file(folder: Path, step: int) -> Path:
    return folder / _VALIDATION / f"step_{step:06d}.json"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel holds the lock for this process, so it can't outlive it."""
    lock = FileLock(folder / ".lock", timeout=_LOCK_WAIT_S)
    try:
        refuse_foreign(folder)
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        CheckpointFolder(folder / CHECKPOINTS).check_links()
    except Timeout:
        raise UserError(
            f"Another run is training in {folder}. Stop it, or choose another --output_dir."
        ) from None
    except OSError as error:
        lock.release()
        raise UserError(
            f"Can't write files and symbolic links in {folder}: {error.strerror}. Choose another --output_dir."
        ) from error
    try:
        yield
    finally:
        lock.release()


def rewind(folder: Path, step: int | None) -> list[dict[str, Any]]:
    """Take the run's records back to its checkpoint, or to nothing. Returns the logged steps that remain."""
    if step is None:
        for earlier in filter(Path.exists, (folder / name for name in (METRICS, *_SCORES))):
            moved = set_aside(earlier, "old")
            logger.warning("With no checkpoint the run starts afresh, and %s is now %s.", earlier, moved.name)
        return []
    for record in [path for name in _SCORES for path in folder.glob(f"{name}/step_*")]:
        # The resume is about to produce these again.
        if (number := record.stem.removeprefix("step_")).isdigit() and int(number) > step:
            (shutil.rmtree if record.is_dir() else os.unlink)(record)
    return rewind_metrics(folder / METRICS, step)


def write_json(path: Path, content: object) -> None:
    """Whole or not at all, with null for what isn't finite."""
    finite = json.loads(json.dumps(content), parse_constant=lambda name: None)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(finite, indent=2) + "\n")
    sync(draft)
    draft.replace(path)


def refuse_foreign(folder: Path) -> None:
    if (folder / CHECKPOINTS / "last" / "training_state" / "training_step.json").exists():
        raise UserError(
            f"{folder} holds a run of LeRobot, whose place in the data can't be recovered. To go on from its "
            f"weights, use --policy.path={folder} and a new --output_dir."
        )
    is_ours = any(folder.glob("logs/rank0.log")) or any(
        folder.glob(f"{CHECKPOINTS}/*/training_state/state.json")
    )
    if (folder / CONFIG).exists() and not is_ours:
        raise UserError(
            f"{folder} has a {CONFIG} that isn't a run's, and would lose it. Choose another --output_dir."
        )
