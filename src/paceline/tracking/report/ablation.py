"""An ablation's table: a row for the runs that differ only in seed, with their scores as mean and spread."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from paceline.metrics import is_number
from paceline.tracking.report.runs import Run
from paceline.tracking.report.settings import deciding, follows_from_another, spell

logger = logging.getLogger(__name__)

SUCCESS, MAX_REWARD, SUM_REWARD = "eval/pc_success", "eval/avg_max_reward", "eval/avg_sum_reward"
_TITLES = {
    SUCCESS: "Success, %",
    MAX_REWARD: "Max reward",
    SUM_REWARD: "Total reward",
    "val/action_error": "Action error",
    "val/loss": "Held-out loss",
    "loss": "Training loss",
}


@dataclass(frozen=True)
class Score:
    """One metric over a group's runs, as far as they have it."""

    values: list[float]

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return stdev(self.values) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Column:
    metric: str
    when: str
    """best or final."""

    @property
    def title(self) -> str:
        return _TITLES.get(self.metric) or f"{self.metric.removeprefix(f'{SUCCESS}/')}, %"

    @property
    def is_of_a_task(self) -> bool:
        return self.metric.count("/") > 2


@dataclass(frozen=True)
class Group:
    runs: list[Run]
    settings: dict[str, Any]

    @property
    def seeds(self) -> list[Any]:
        return [run.config["seed"] for run in self.runs if "seed" in run.config]

    @property
    def steps(self) -> list[int]:
        """How far the runs have come. Several, if some are unfinished or stopped early."""
        return sorted({int(run.last("step") or 0) for run in self.runs if not run.is_evaluation})

    def score(self, column: Column) -> Score:
        values = (_value(run, column) for run in self.runs)
        return Score([value for value in values if value is not None])


@dataclass(frozen=True)
class Ablation:
    groups: list[Group]
    settings: list[str]
    """Those in which the groups differ."""
    columns: list[Column]

    @property
    def main_columns(self) -> list[Column]:
        return [column for column in self.columns if not column.is_of_a_task]

    @property
    def mixes_kinds(self) -> bool:
        return len({group.runs[0].is_evaluation for group in self.groups}) > 1


def make_ablation(runs: Sequence[Run]) -> Ablation:
    by_settings: dict[tuple[bool, str], Group] = {}
    for run in runs:
        settings = deciding(run.config)
        key = run.is_evaluation, json.dumps(settings, sort_keys=True)
        by_settings.setdefault(key, Group([], settings)).runs.append(run)
    groups = list(by_settings.values())
    for group in groups:
        _warn_of_false_spread(group)

    def differs(name: str) -> bool:
        """Among the runs or among the evaluations, which have settings that runs lack."""
        values = {(group.runs[0].is_evaluation, spell(group.settings.get(name))) for group in groups}
        return len(values) > len({kind for kind, _ in values})

    rows = [group.settings for group in groups]
    names = dict.fromkeys(name for row in rows for name in row)
    shown = [name for name in names if differs(name) and not follows_from_another(name, rows)]
    columns = [Column(metric, when) for metric in _metrics(runs) for when in ("best", "final")]
    return Ablation(groups, shown, [each for each in columns if any(g.score(each).values for g in groups)])


def _warn_of_false_spread(group: Group) -> None:
    names = ", ".join(run.name for run in group.runs)
    if len({*map(spell, group.seeds)}) < len(group.seeds):
        logger.warning(
            "The row of %s has a seed twice, so its spread isn't that of seeds. Leave one out.", names
        )
    if len(group.steps) > 1:
        logger.warning(
            "The row of %s mixes runs that end at steps from %d to %d.",
            names,
            group.steps[0],
            group.steps[-1],
        )


def _metrics(runs: Sequence[Run]) -> list[str]:
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    parts = [name for name in logged if name.startswith(f"{SUCCESS}/")]
    succeeds = any(value for run in runs for _, value in run.series(SUCCESS))
    wanted = [SUCCESS, *parts, MAX_REWARD, *[SUM_REWARD] * (not succeeds), "val/action_error", "val/loss"]
    return [name for name in wanted if name in logged] or ["loss"]


def _value(run: Run, column: Column) -> float | None:
    rows = [row for row in run.rows if column.metric in row]
    if column.when == "final":
        # A last score that isn't finite is no reason to show an earlier one.
        return rows[-1][column.metric] if rows and is_number(rows[-1][column.metric]) else None
    rows = [row for row in rows if is_number(row[column.metric])]
    if run.is_evaluation or not rows:
        return None
    if not column.metric.startswith("eval/"):
        return min(row[column.metric] for row in rows)
    # All of a simulator's scores come from one step, the one that checkpoints/best is by default.
    return max(rows, key=_merit)[column.metric]


def _merit(row: dict[str, Any]) -> tuple[float, float]:
    success = row.get(SUCCESS) or 0
    return success, row.get(MAX_REWARD if success else SUM_REWARD) or 0
