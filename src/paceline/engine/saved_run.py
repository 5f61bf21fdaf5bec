"""The format of training_state/. Tensors are whole and named, so that any layout can resume from any other."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from paceline.config.optimizer import EmaConfig
from paceline.errors import UserError

FORMAT_VERSION = 1
WEIGHTS = "pretrained_model"
AVERAGED_WEIGHTS = "pretrained_model_ema"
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


def scored_weights(ema: EmaConfig) -> str:
    """The folder of the weights that a run scores, and so hands over."""
    return AVERAGED_WEIGHTS if ema.enable and ema.use_for_eval else WEIGHTS


def write_state(checkpoint: Path, run: SavedRun, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, checkpoint / TENSORS)
    (checkpoint / STATE).write_text(
        json.dumps({"format_version": FORMAT_VERSION, **asdict(run)}, indent=2) + "\n"
    )


def refuse_newer_format(checkpoint: Path) -> None:
    """Before anything else is read: to us, a newer format might look like damage."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        if (version := json.loads((checkpoint / STATE).read_bytes())["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{checkpoint} has format version {version}, and this Paceline reads up to {FORMAT_VERSION}. "
                "Upgrade Paceline."
            )


def read_state(checkpoint: Path) -> SavedRun:
    stored = json.loads((checkpoint / STATE).read_bytes())
    return SavedRun(**{field.name: stored[field.name] for field in fields(SavedRun)})


class SavedTensors(Mapping[str, Tensor]):
    """Read one at a time."""

    def __init__(self, checkpoint: Path) -> None:
        self._file = safe_open(checkpoint / TENSORS, framework="pt")

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.keys())

    def __len__(self) -> int:
        return len(self._file.keys())
