"""meta/info.json: the rate, the declared columns and the path templates."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from paceline.data.files import opened
from paceline.data.findings import Findings, Unreadable
from paceline.errors import UserError

INFO = "meta/info.json"
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "video", "image", "other"]
    shape: tuple[int, ...]  # (C, H, W) for a camera
    joints: tuple[str, ...] = ()
    is_depth: bool = False

    @property
    def is_camera(self) -> bool:
        return self.kind in ("video", "image")


@dataclass(frozen=True)
class Info:
    version: str
    fps: float
    columns: dict[str, Column]
    data_path: str
    video_path: str
    chunks_size: int
    total_episodes: int | None
    total_frames: int | None


def read_json(path: Path, *, lines: bool = False) -> Any:
    try:
        with opened(path):
            text = path.read_text(encoding="utf-8-sig")
        # Not splitlines, which also splits at separators that a task's text may hold.
        return [json.loads(line) for line in text.split("\n") if line.strip()] if lines else json.loads(text)
    except ValueError as error:
        raise Unreadable("damaged_file", f"isn't valid JSON ({error})") from None


def read_info(root: Path, findings: Findings) -> Info:
    path = root / INFO
    try:
        raw = read_json(path)
        info = Info(
            version=str(raw.get("codebase_version", "")),
            fps=float(raw["fps"]),
            columns={name: _column(name, entry, findings) for name, entry in raw["features"].items()},
            data_path=raw.get("data_path") or "",
            video_path=raw.get("video_path") or "",
            chunks_size=int(raw.get("chunks_size") or 1000),
            total_episodes=raw.get("total_episodes"),
            total_frames=raw.get("total_frames"),
        )
    except Unreadable as error:
        raise UserError(f"{path} {error}. {error.remedy}.") from None
    except KeyError as error:
        raise UserError(
            f"{path} lacks {error}. Paceline reads LeRobot datasets v2.0, v2.1 and v3.0."
        ) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a value of the wrong type ({error}). Correct it.") from None
    if not 0 < info.fps < math.inf:
        raise UserError(f"{path} gives fps as {info.fps}. Set it to the rate of the rows.")
    return info


def _column(name: str, entry: dict[str, Any], findings: Findings) -> Column:
    dtype, labels = entry["dtype"], _flatten(entry.get("names"))
    shape = tuple(int(size) for size in np.ravel(entry.get("shape") or 1))
    if min(shape) < 0 or (0 in shape and dtype in ("video", "image")):
        raise ValueError(f"{name} has the shape {list(shape)}")
    if dtype not in ("video", "image"):
        if 0 in shape or not str(dtype).startswith(("float", "int", "uint", "bool", "double")):
            return Column(name, "other", shape)
        return Column(name, "number", shape, tuple(labels) if len(labels) == math.prod(shape) else ())

    details = entry.get("info") or entry.get("video_info") or {}
    is_depth = bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
    if len(shape) == 2:
        shape = (*shape, 1)
    if len(shape) != 3:
        raise ValueError(f"the camera {name} has the shape {list(shape)}")
    # The numbers decide where they can, because many tools copy the axes' names from an example.
    named_first = bool(labels) and labels[0].lower().startswith("c")
    if shape[0] in _CHANNEL_COUNTS and (shape[2] not in _CHANNEL_COUNTS or named_first):
        findings.notice("channels_first", f"The shape of {name} is read as channels, height, width.", name)
        return Column(name, dtype, shape, is_depth=is_depth)
    return Column(name, dtype, (shape[2], shape[0], shape[1]), is_depth=is_depth)


def _flatten(names: Any) -> list[str]:
    """Names come as a list, as a list of lists, or as a dictionary of lists or of positions."""
    if isinstance(names, dict):
        by_position = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten(item)]
    return [] if names is None else [str(names)]
