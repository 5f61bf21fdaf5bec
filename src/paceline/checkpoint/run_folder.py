"""A run's folder: its name, its lock, and the checkpoint that it resumes from."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from paceline.checkpoint.folder import CheckpointFolder, remove, set_aside, spare_name, sync
from paceline.checkpoint.paths import copied_step, linked
from paceline.checkpoint.scoreboard import SCOREBOARD, Scoreboard, logged_scoreboard, read_scoreboard
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.launch.output_folder import output_folder
from paceline.metrics import METRICS, read_metrics

logger = logging.getLogger(__name__)

CONFIG, CHECKPOINTS = "config.json", "checkpoints"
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
    with contextlib.ExitStack() as stack:
        try:
            refuse_foreign(folder)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=_LOCK_WAIT_S))
            CheckpointFolder(folder / CHECKPOINTS).check_links()
        except Timeout:
            raise UserError(
                f"Another run is training in {folder}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Can't write files and symbolic links in {folder}: {error.strerror}. Choose another --output_dir."
            ) from error
        yield


def rewind(folder: Path, step: int | None) -> bool:
    """Take the run's records back to its checkpoint, or to nothing. Returns whether `step` has been logged."""
    if step is None:
        for earlier in filter(Path.exists, (folder / name for name in (METRICS, SCOREBOARD, *_SCORES))):
            moved = set_aside(earlier, "old")
            logger.warning("With no checkpoint the run starts afresh, and %s is now %s.", earlier, moved.name)
        return False
    for record in [path for name in _SCORES for path in folder.glob(f"{name}/step_*")]:
        # The resume is about to produce these again.
        if (number := record.stem.removeprefix("step_")).isdecimal() and int(number) > step:
            remove(record)
    return (folder / METRICS).exists() and _rewind_metrics(folder, step)


def _rewind_metrics(folder: Path, step: int) -> bool:
    path = folder / METRICS
    rows, damaged = read_metrics(folder)
    if damaged:
        shutil.copy(path, copy := spare_name(path, "damaged"))
        sync(copy)
        logger.warning(
            "Line %d of %s is damaged. The rows that can be read stay, and %s is the file as it was.",
            damaged[0],
            path,
            copy.name,
        )
    text = "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step)
    if text.encode() != path.read_bytes():
        _write_whole(path, text)
    return any(row["step"] == step for row in rows)


def scores_up_to(folder: Path, step: int, is_scored: bool) -> Scoreboard:
    """Call it before `rewind`. Where the scores are lost, `kept` has each step that may have been the best."""
    checkpoints = CheckpointFolder(folder / CHECKPOINTS)
    saved = [int(path.name) for path in checkpoints.all() if int(path.name) <= step]
    if (board := read_scoreboard(folder)) is not None:
        board = replace(board, since=min(board.since, step))
        board.rows = [row for row in board.rows if row["step"] <= step]
        while board.best is not None and board.best["step"] not in saved:
            board.rows.remove(board.best)  # or no checkpoint would count as the best until it beat this one
        return board
    if (folder / SCOREBOARD).exists():
        moved = set_aside(folder / SCOREBOARD, "damaged")
        logger.warning("%s can't be read. It is now %s.", folder / SCOREBOARD, moved.name)
    if (best := linked(checkpoints.root, "best")) is not None:
        name = best.resolve().name
        if (best_step := int(name) if name.isdecimal() else copied_step(best)) in saved:
            return Scoreboard("", kept=[best_step])
    logged = logged_scoreboard(folder)
    was_scored = logged.rows if logged else is_scored or any((folder / name).exists() for name in _SCORES)
    if was_scored:
        logger.warning("Nothing in %s says which checkpoint was best, so all that it has are kept.", folder)
    return Scoreboard("", kept=saved if was_scored else [])


def write_json(path: Path, content: object) -> None:
    """Whole or not at all, with null for what isn't finite."""
    finite = json.loads(json.dumps(content), parse_constant=lambda name: None)
    path.parent.mkdir(parents=True, exist_ok=True)
    _write_whole(path, json.dumps(finite, indent=2) + "\n")


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    sync(draft)
    draft.replace(path)


def refuse_foreign(folder: Path) -> None:
    if any(folder.glob(f"{CHECKPOINTS}/*/training_state/training_step.json")):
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
