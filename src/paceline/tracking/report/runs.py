"""What a run's folder holds, read while the run may still be writing to it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

from paceline.config import text
from paceline.errors import UserError
from paceline.metrics import METRICS, is_number, read_metrics

# Distinct to colour-blind readers too.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#777777")


@dataclass(frozen=True)
class Run:
    name: str
    color: str
    folder: Path
    config: dict[str, Any]
    rows: list[dict[str, Any]]

    def series(self, *keys: str) -> list[tuple[float, ...]]:
        """The step and the values of `keys`, wherever all were logged and finite."""
        points = (tuple(row.get(key) for key in ("step", *keys)) for row in self.rows)
        return [point for point in points if all(map(is_number, point))]  # type: ignore[misc]

    def last(self, key: str) -> float | None:
        points = self.series(key)
        return points[-1][1] if points else None

    def typical(self, key: str) -> float | None:
        """The median, since the first steps include warming up."""
        values = [value for _, value in self.series(key)]
        return median(values) if values else None

    def newest(self, pattern: str) -> tuple[int, Path] | None:
        """Of the files that match `pattern`, such as eval/step_*/x, the one of the latest step."""
        steps = {
            int(digits): file
            for file in self.folder.glob(pattern)
            if (digits := Path(file.relative_to(self.folder).parts[1]).stem.removeprefix("step_")).isdecimal()
        }
        return max(steps.items()) if steps else None


def read_runs(folders: Sequence[Path]) -> list[Run]:
    paths = list(dict.fromkeys(Path(os.path.normpath(folder.absolute())) for folder in folders))
    for path in paths:
        if not ((path / "config.json").is_file() and "policy" in read_json(path / "config.json")):
            inside = sorted(file.parent for file in path.glob("*/metrics.jsonl"))
            remedy = f"Try {inside[0]}." if inside else "Give the --output_dir of a `paceline train`."
            raise UserError(f"{path} is not a run: it has no config.json of one. {remedy}")
    return [
        Run(name, color, path, read_json(path / "config.json"), _read_rows(path))
        for name, color, path in zip(_distinct_names(paths), cycle(COLORS), paths)
    ]


def read_json(file: Path) -> dict[str, Any]:
    if not isinstance(content := text.read_json(file), dict):
        raise UserError(f"{file} is damaged: it holds no JSON object. Mend it or take it out.")
    return content


def _read_rows(run: Path) -> list[dict[str, Any]]:
    if not (file := run / METRICS).exists():
        return []
    rows, damaged = read_metrics(run)
    *finished, _being_written = file.read_bytes().split(b"\n")
    if damaged and damaged[0] <= len(finished):
        raise UserError(
            f"Line {damaged[0]} of {file} is damaged: it holds no logged step. Mend it or take it out."
        )
    return rows


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
