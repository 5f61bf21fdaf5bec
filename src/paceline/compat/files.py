"""Read a checkpoint's files, and name the one that is missing or damaged."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from paceline.compat.adapters.base import Json
from paceline.config import text
from paceline.errors import UserError

WEIGHTS_FILE = "model.safetensors"
LEROBOT_NAME, OUR_NAME = "train_config.json", "paceline_config.json"
"""A run's settings, as LeRobot reads them and as we do."""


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
