"""The folders that a report compares. A run may still be writing to its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

from paceline.errors import UserError
from paceline.metrics import METRICS, is_number, read_metrics
from paceline.tracking.report import evaluations
from paceline.tracking.report.evaluations import (
    EVAL_INFO,
    HELD_OUT,
    Rollouts,
    read_json,
    read_rollouts,
    reading,
)

COMPARISON = "comparison.json"
# Distinct to colour-blind readers too.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#777777")


@dataclass(frozen=True)
class Run:
    """A training, or an evaluation, whose scores are its one row."""

    name: str
    color: str
    folder: Path
    config: dict[str, Any]
    rows: list[dict[str, Any]]
    is_evaluation: bool = False
    rollouts: Rollouts | None = None
    """The latest."""
    rollouts_step: int | None = None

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
    """A comparison stands for the evaluations in it."""
    given = (Path(os.path.normpath(folder.absolute())) for folder in folders)
    paths = list(dict.fromkeys(path for folder in given for path in _compared_in(folder) or [folder]))
    return [_read(*each) for each in zip(_distinct_names(paths), cycle(COLORS), paths)]


def _compared_in(folder: Path) -> list[Path]:
    if not (folder / COMPARISON).is_file():
        return []
    with reading(folder / COMPARISON) as comparison:
        return [folder / Path(each["folder"]).name for each in comparison["checkpoints"]]


def _read(name: str, color: str, path: Path) -> Run:
    if (path / "config.json").is_file() and isinstance(
        (config := read_json(path / "config.json")).get("policy"), dict
    ):
        run = Run(name, color, path, config, _read_rows(path))
        if (newest := run.newest(f"eval/step_*/{EVAL_INFO}")) is None:
            return run
        return replace(run, rollouts_step=newest[0], rollouts=read_rollouts(newest[1]))
    if (path / EVAL_INFO).is_file() or (path / HELD_OUT).is_file():
        rollouts = read_rollouts(path / EVAL_INFO) if (path / EVAL_INFO).is_file() else None
        row = {"step": 0} | evaluations.scores_of(path, rollouts)
        return Run(name, color, path, evaluations.settings_of(path), [row], True, rollouts)
    inside = sorted(
        file.parent for mark in (METRICS, EVAL_INFO, HELD_OUT, COMPARISON) for file in path.glob(f"*/{mark}")
    )
    remedy = f"Try {inside[0]}." if inside else "Give the --output_dir of a `paceline train` or `eval`."
    raise UserError(f"{path} is not a run, nor a finished evaluation. {remedy}")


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
