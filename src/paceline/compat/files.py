"""A checkpoint's files: which ones hold its weights, and which one is missing or damaged."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from paceline.compat.adapters.base import Json
from paceline.config import text
from paceline.errors import UserError

Base = tuple[str, str | None]
"""The policy that an adapter belongs to: a folder, or a Hub id and a commit."""

WEIGHTS_FILE = "model.safetensors"
ADAPTER_SETTINGS, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."
LEROBOT_NAME, OUR_NAME = "train_config.json", "paceline_config.json"
"""A run's settings, as LeRobot reads them and as we do."""


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_SETTINGS).exists() and not (folder / WEIGHTS_FILE).exists()


def read_base(folder: Path) -> Base:
    settings = read_json(folder / ADAPTER_SETTINGS)
    if not isinstance(base := settings.get("base_model_name_or_path"), str):
        raise damaged(folder / ADAPTER_SETTINGS, "it names no base")
    return base, settings.get("revision")


def weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    if (folder / WEIGHTS_FILE).exists() or not index.exists():
        return [folder / (ADAPTER_WEIGHTS if is_adapter(folder) else WEIGHTS_FILE)]
    try:
        return sorted({folder / Path(name).name for name in read_json(index)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(index, repr(error)) from error


def read_json(path: Path) -> Json:
    try:
        content = text.read_json(path)
    except text.Malformed as error:
        raise damaged(path, f"it {error.problem}") from None
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n")


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> UserError:
    fault = f"is damaged ({cause})" if path.exists() else "is missing"
    return UserError(f"{path} {fault}. Copy or download the checkpoint again, or use another.")
