"""The format of training_state/. Tensors are whole and named, so that any layout can resume from any other."""

import contextlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from paceline.checkpoint.paths import AVERAGED_WEIGHTS, WEIGHTS
from paceline.config.optimizer import EmaConfig
from paceline.config.text import Malformed, load_json
from paceline.errors import UserError

FORMAT_VERSION = 2
STATE = "training_state/state.json"
TENSORS = "training_state/tensors.safetensors"


@dataclass(frozen=True)
class SavedRun:
    step: int
    samples: int
    elapsed_s: float
    config: dict[str, Any]
    """The run's settings, with presets, precision, features and the global batch filled in."""
    data_fingerprint: str
    unlogged: dict[str, list[float]]
    """Sum and count of each metric, over the steps since the last logged one."""
    held_out: list[tuple[int, int, str]] = field(default_factory=list)
    """The source's number, the index and the digest of each held-out episode. Format 1 has none."""
    speedups: dict[str, Any] | None = None
    """What `auto` chose, and for which hardware and layout. Without it the run goes on with none."""
    stream: dict[str, Any] = field(default_factory=dict)
    """The commits that a streamed run reads, and the size of its windows."""
    format_version: int = FORMAT_VERSION
    """Of the checkpoint that this was read from. A run's format never goes down."""


def scored_weights(ema: EmaConfig) -> str:
    """The folder of the weights that a run scores, and so hands over."""
    return AVERAGED_WEIGHTS if ema.enable and ema.use_for_eval else WEIGHTS


def scored_folder(checkpoint: Path, ema: EmaConfig) -> Path:
    """A checkpoint from before the run kept an average has its own weights alone."""
    folder = checkpoint / scored_weights(ema)
    return folder if folder.is_dir() else checkpoint / WEIGHTS


def write_state(checkpoint: Path, run: SavedRun, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, checkpoint / TENSORS)
    (checkpoint / STATE).write_text(json.dumps(asdict(run), indent=2) + "\n")


def refuse_newer_format(checkpoint: Path) -> None:
    """Before anything else is read: to us, a newer format might look like damage."""
    with contextlib.suppress(FileNotFoundError, Malformed, TypeError, KeyError):
        if (version := _stored(checkpoint)["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{checkpoint} has format version {version}, and this Paceline reads up to {FORMAT_VERSION}. "
                "Upgrade Paceline."
            )


def _stored(checkpoint: Path) -> Any:
    return load_json((checkpoint / STATE).read_bytes(), checkpoint / STATE)


def read_state(checkpoint: Path) -> SavedRun:
    stored = _stored(checkpoint)
    stored["held_out"] = [tuple(episode) for episode in stored.get("held_out", [])]
    stored.setdefault("speedups", None)
    stored.setdefault("stream", {})
    return SavedRun(**{each.name: stored[each.name] for each in fields(SavedRun)})


def read_tensors(checkpoint: Path) -> dict[str, Tensor]:
    """The file is mapped, so each takes memory only once it is read."""
    return load_file(checkpoint / TENSORS)
