"""Which columns become which features: dropping, joining and renaming, in that order."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from paceline.config.dataset import MixedSourceConfig
from paceline.data.findings import Findings, abridge
from paceline.data.info import Column
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Feature, FeatureType, vector_type

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True)
class Recipe:
    """A feature, and the columns that make it."""

    feature: Feature
    columns: tuple[Column, ...]
    order: tuple[int, ...] | None = None
    """For each joint that the policy reads, its place in the columns laid end to end. None: as recorded."""

    @property
    def is_camera(self) -> bool:
        return self.feature.type is FeatureType.VISUAL

    def ordered(self, recorded: np.ndarray) -> np.ndarray:
        """(…, joints) from the order of the columns into the policy's."""
        return recorded if self.order is None else recorded[..., self.order]

    @property
    def joints(self) -> list[str]:
        """Where the dataset gives no names, or the same one twice, joints are numbered."""
        named = [joint for column in self.columns for joint in column.joints]
        if len(set(named)) == math.prod(self.feature.shape):
            return named
        return [
            f"{column.name}.{i}" if len(self.columns) > 1 else str(i)
            for column in self.columns
            for i in range(math.prod(column.shape))
        ]


@dataclass(frozen=True)
class Selection:
    recipes: dict[str, Recipe]
    names: set[str]
    """Every name that a feature had along the way, for telling whether a flag matched anything."""


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def select_features(
    columns: Mapping[str, Column],
    drop: Sequence[str],
    concat: Mapping[str, Sequence[str]],
    renames: Sequence[Mapping[str, str]],
    findings: Findings,
) -> Selection:
    groups: dict[str, tuple[Column, ...]] = {name: (column,) for name, column in columns.items()}
    seen = set(groups)
    groups = _join(_without(groups, drop), concat, findings)
    for rename_map in renames:
        seen |= set(groups)
        groups = _rename(groups, rename_map)
    seen |= set(groups)

    recipes, unused = {}, []
    for key, group in _without(groups, drop).items():
        first = group[0]
        if first.is_camera:
            recipes[key] = Recipe(Feature(FeatureType.VISUAL, (3, *first.shape[1:])), group)
        elif first.kind == "other":
            findings.notice("text_column", f"{key} holds text, bytes or nothing, and is ignored.", key)
        elif key == ACTION or key.startswith("observation"):
            kind = vector_type(key)
            shape = first.shape if len(group) == 1 else (sum(math.prod(part.shape) for part in group),)
            recipes[key] = Recipe(Feature(kind, shape), group)
        elif key not in _BOOKKEEPING:
            unused.append(key)

    if ACTION not in recipes:
        _refuse_no_action(unused, [key for key in recipes if "action" in key], renames, findings)
    elif STATE not in recipes and (states := [key for key in unused if key.split(".")[0] == "state"]):
        flag = _flag_to_make({STATE: states}, renames, findings)
        findings.notice(
            "unused_state", f"There is no {STATE}. To use {abridge(states)}, add {flag}", warn=True
        )
    return Selection(recipes, seen)


def _without(groups: dict[str, tuple[Column, ...]], patterns: Sequence[str]) -> dict[str, tuple[Column, ...]]:
    dropped = {name for pattern in patterns for name in matching(groups, pattern)}
    return {name: group for name, group in groups.items() if name not in dropped}


def _join(
    groups: dict[str, tuple[Column, ...]], concat: Mapping[str, Sequence[str]], findings: Findings
) -> dict[str, tuple[Column, ...]]:
    numeric = [name for name, group in groups.items() if group[0].kind == "number"]
    joined = {}
    for key, patterns in concat.items():
        parts = [matching(numeric, pattern) for pattern in patterns]
        if not parts or not all(parts):
            lacking = patterns[parts.index([])] if parts else "nothing"
            raise UserError(
                f"--dataset.concat_features makes {key} from {lacking}, which is no numeric column of "
                f"{findings.name}. Choose from: {abridge(numeric, 30)}."
            )
        joined[key] = tuple(groups[name][0] for names in parts for name in names)
    used = {column.name for group in joined.values() for column in group}
    return {name: group for name, group in groups.items() if name not in used} | joined


def _rename(
    groups: dict[str, tuple[Column, ...]], rename_map: Mapping[str, str]
) -> dict[str, tuple[Column, ...]]:
    origins: dict[str, str] = {}
    for name in groups:
        key = rename_map.get(name, name)
        if origins.setdefault(key, name) != name:
            raise UserError(
                f"The rename map gives {origins[key]} and {name} the same name, {key}. "
                "Rename one differently, or join them with --dataset.concat_features."
            )
    return {key: groups[name] for key, name in origins.items()}


def _refuse_no_action(
    unused: list[str], observed: list[str], renames: Sequence[Mapping[str, str]], findings: Findings
) -> None:
    message = f"{findings.name} has no feature named {ACTION}."
    likely = [key for key in unused if "action" in key.lower() and not key.startswith("annotation")]
    if not (candidates := likely or unused + observed):
        findings.fault("no_action", message, "Training needs demonstrated actions")
        return
    parts = [key for key in likely if key.startswith("action.")] or candidates[:1]
    wanted = {ACTION: parts}
    if states := [key for key in unused if key.split(".")[0] == "state"]:
        wanted[STATE] = states
    remedy = f"Say which to use, as in {_flag_to_make(wanted, renames, findings)}"
    findings.fault("no_action", f"{message} Candidates: {abridge(candidates, 30)}.", remedy)


def _flag_to_make(
    wanted: dict[str, list[str]], renames: Sequence[Mapping[str, str]], findings: Findings
) -> str:
    if any(len(parts) > 1 for parts in wanted.values()):
        return findings.flag("concat_features", findings.config.concat_features | wanted)
    current = renames[0 if isinstance(findings.config, MixedSourceConfig) else -1]
    return findings.flag("rename_map", {**current, **{parts[0]: key for key, parts in wanted.items()}})
