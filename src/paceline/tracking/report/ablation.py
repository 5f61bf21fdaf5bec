"""An ablation's table: a row for the runs that differ only in seed, with their scores as mean and spread."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from paceline.config.conventions import run_settings
from paceline.config.dotted import flatten
from paceline.config.policy import PolicyConfig
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.metrics import is_number
from paceline.tracking.report.runs import Run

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
# A resume may change these, since they leave each step alone. Still they decide a score.
_DECIDE_A_SCORE = (
    *("steps", "epochs", "env.", "eval.n_episodes", "eval.max_episode_steps", "ema."),
    *("max_eval_samples", "validation.patience"),
)
_MAKE_THE_BATCH = ("batch_size", "nproc", "accelerator.gradient_accumulation.steps")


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
        settings = _deciding(run.config)
        key = run.is_evaluation, json.dumps(settings, sort_keys=True)
        by_settings.setdefault(key, Group([], settings)).runs.append(run)
    groups = list(by_settings.values())
    for group in groups:
        _warn_of_false_spread(group)

    def differs(name: str) -> bool:
        """Among the runs or among the evaluations, which have settings that runs lack."""
        values = {(group.runs[0].is_evaluation, spell(group.settings.get(name))) for group in groups}
        return len(values) > len({kind for kind, _ in values})

    names = dict.fromkeys(name for group in groups for name in group.settings)
    shown = [name for name in names if differs(name) and not _follows_from_type(name, groups)]
    columns = [Column(metric, when) for metric in _metrics(runs) for when in ("best", "final")]
    return Ablation(groups, shown, [each for each in columns if any(g.score(each).values for g in groups)])


def spell(value: Any) -> str:
    if value is None:
        return "–"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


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


def _deciding(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on a score, but for the seed. Those that are newer than a run have their defaults."""
    kind = config.get("policy", {}).get("type")
    known = run_settings(TrainConfig, config_class(kind) if kind in tuple(POLICY_TYPES) else PolicyConfig)
    given = flatten(config, known)
    sections = {name.rpartition(".")[0] for name in given}
    defaults = {
        name: encode(setting.default)
        for name, setting in known.items()
        if name not in given and name.rpartition(".")[0] in sections and "steps" in given
    }
    kept = _DECIDE_A_SCORE + (() if given.get("global_batch_size") else _MAKE_THE_BATCH)

    def decides(name: str) -> bool:
        if name not in known:
            return True
        return known[name].affects_score and (not known[name].may_change or name.startswith(kept))

    return {
        name: value
        for name, value in (given | defaults).items()
        if name != "seed" and value is not None and decides(name)
    }


def _follows_from_type(name: str, groups: Sequence[Group]) -> bool:
    """Two kinds of policy differ in dozens of settings. Those matter that differ within a kind."""
    values = {(spell(g.settings.get("policy.type")), spell(g.settings.get(name))) for g in groups}
    is_everywhere = all(name in group.settings for group in groups)
    kinds = {kind for kind, _ in values}
    return name.startswith("policy.") and not is_everywhere and len(kinds) == len(values)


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
