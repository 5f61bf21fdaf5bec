"""meta/info.json: the rate, the declared columns and the path templates."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paceline.data.findings import Findings, Unreadable
from paceline.data.storage.files import INFO, read_json
from paceline.errors import UserError

_CHANNEL_COUNTS = (1, 3, 4)
_MOST_AXES = 8
_CAMERA_DTYPES: dict[str, Literal["video", "image"]] = {"video": "video", "image": "image"}
_NUMBER_DTYPE = re.compile("float|int|bool|double")
_TEXT_DTYPE = re.compile("str|text|utf|char|byte|binary|language|audio|json|dict|object|date|time")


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


def read_info(root: Path, names: set[str], findings: Findings) -> Info:
    path = root / INFO
    try:
        raw = read_json(path)
        # Not every converter to Lance says so in info.json.
        has_tables = any(name.startswith("data/") and name.endswith(".parquet") for name in names)
        found = "lance" if not has_tables and any(".lance/" in name for name in names) else "lerobot"
        if (storage := str(raw.get("storage_format") or found).lower()) != "lerobot":
            raise UserError(
                f"{root} is a {storage.capitalize():.40} dataset, and Paceline reads only Parquet and MP4. "
                "Give --dataset.root the dataset that it was made from."
            )
        if not (fps := number(raw["fps"])):
            raise UserError(f"{path} gives fps as {raw['fps']!r:.40}. Set it to the rate of the rows.")
        return Info(
            version=str(raw.get("codebase_version", "")),
            fps=fps,
            columns={name: _column(name, entry, findings) for name, entry in raw["features"].items()},
            data_path=_template(raw.get("data_path")),
            video_path=_template(raw.get("video_path")),
            chunks_size=whole_number(raw.get("chunks_size")) or 1000,
            total_episodes=whole_number(raw.get("total_episodes")),
            total_frames=whole_number(raw.get("total_frames")),
        )
    except Unreadable as error:
        raise UserError(f"{path} {error}. {error.remedy}.") from None
    except KeyError as error:
        raise UserError(
            f"{path} lacks {error}. Paceline reads LeRobot datasets v2.0, v2.1 and v3.0."
        ) from None
    except (AttributeError, ValueError) as error:
        raise UserError(f"{path} has a value of the wrong type ({error}). Correct it.") from None


def number(value: Any) -> float | None:
    """A count or a time in the metadata, also if it is quoted or alone in a list. None if it is no such thing."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    try:
        return float(value) if not isinstance(value, bool) and 0 <= float(value) < 2**53 else None
    except (TypeError, ValueError, OverflowError):
        return None


def whole_number(value: Any) -> int | None:
    return int(found) if (found := number(value)) is not None and found.is_integer() else None


def _template(value: Any) -> str:
    """One that pads a number to any width is as wrong as none."""
    is_path = isinstance(value, str) and len(value) < 1000
    return value if is_path and not re.search(r":[^}]*(\d{3}|\{)|\0", value) else ""


def _column(name: str, entry: Any, findings: Findings) -> Column:
    if not isinstance(entry, dict):
        raise ValueError(f"{name} is declared as {entry!r:.40}, with no dtype and shape")
    spelled, labels = str(entry.get("dtype")).strip().lower(), _flatten(entry.get("names"))
    if _TEXT_DTYPE.search(spelled):
        return Column(name, "other", ())
    sizes = entry.get("shape") or 1
    sizes = sizes if isinstance(sizes, list) else [sizes]
    shape = tuple(size for size in map(whole_number, sizes) if size is not None)
    details = entry.get("info") or entry.get("video_info")
    details = details if isinstance(details, dict) else {}
    dtype = _CAMERA_DTYPES.get(spelled)
    if len(shape) < len(sizes) or len(shape) > _MOST_AXES or (dtype and 0 in shape):
        raise ValueError(f"{name} has the shape {sizes!r:.60}")
    if dtype is None:
        if not _NUMBER_DTYPE.search(spelled) and len(shape) == 3:
            raise ValueError(f"{name} has the dtype {entry.get('dtype')!r:.40}; a camera's is video or image")
        if 0 in shape:
            return Column(name, "other", shape)
        # Whether another dtype stands for numbers shows in the rows.
        return Column(name, "number", shape, tuple(labels) if len(labels) == math.prod(shape) else ())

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
