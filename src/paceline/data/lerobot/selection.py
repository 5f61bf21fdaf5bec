"""Which columns become which features: dropping, joining and renaming, in that order."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from paceline.config.dataset import MixedSourceConfig
from paceline.data.findings import Findings
from paceline.data.lerobot.info import Column
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, vector_type
from paceline.formatting import abridge
from paceline.robot import Origin, Robot

log = logging.getLogger(__name__)

_VECTORS = (ACTION, STATE, ENV_STATE)
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")

_Groups = dict[str, tuple[Column, ...]]


@dataclass(frozen=True)
class FeatureSpec:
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
    def names(self) -> list[str]:
        """What joints are matched by, as recorded. Empty unless some column names its own, and none twice.

        A joint without a name, or with that of another column's, is known by its column.
        """
        named = [each for each in self.columns if len({*each.joints}) == math.prod(each.shape)]
        counts = Counter(joint for column in named for joint in column.joints)
        return [
            joint if column in named and counts[joint] == 1 else f"{column.name}.{joint}"
            for column in (self.columns if named else ())
            for joint in (column.joints if column in named else map(str, range(math.prod(column.shape))))
        ]

    @property
    def joints(self) -> list[str]:
        """What joints are shown as, in the policy's order. They are numbered unless each has its own name."""
        names = [joint for column in self.columns for joint in column.joints]
        if len({*names}) != math.prod(self.feature.shape):
            names = [
                f"{column.name}.{i}" if len(self.columns) > 1 else str(i)
                for column in self.columns
                for i in range(math.prod(column.shape))
            ]
        return self._in_order(names)

    def _in_order(self, names: list[str]) -> list[str]:
        return [names[place] for place in self.order] if self.order and names else names

    @property
    def origin(self) -> Origin:
        shapes = {
            column.name: self.feature.shape if self.is_camera else column.shape for column in self.columns
        }
        return Origin({**shapes}, tuple(self._in_order(self.names)), self.order)


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def select_features(
    columns: Mapping[str, Column],
    drop: Sequence[str],
    concat: Mapping[str, Sequence[str]],
    renames: Sequence[Mapping[str, str]],
    findings: Findings,
    robot: Robot | None = None,
) -> tuple[dict[str, FeatureSpec], set[str]]:
    """The features, and every name that one had along the way, which tells whether a flag matched anything.

    What the flags leave alone is joined and renamed as it was for `robot`, a checkpoint's.
    """
    groups: _Groups = {name: (column,) for name, column in columns.items()}
    seen = set(groups)
    groups = _join(_without(groups, drop), concat, findings)
    for rename_map in renames:
        seen |= set(groups)
        groups = _rename(groups, rename_map)
    seen |= set(groups)
    if robot is not None:
        mentioned = {*concat, *(name for each in renames for pair in each.items() for name in pair)}
        groups = _as_for(robot, groups, mentioned, findings)
        seen |= set(groups)

    specs, unused = {}, []
    for key, group in _without(groups, drop).items():
        first = group[0]
        if first.is_camera and key in _VECTORS:
            message = f"{key} must hold numbers, but is the camera {first.name}."
            findings.fault(
                "camera_as_vector", message, "Give it a name under observation.images with --rename_map"
            )
        elif first.is_camera:
            specs[key] = FeatureSpec(Feature(FeatureType.VISUAL, (3, *first.shape[1:])), group)
        elif first.kind == "other":
            findings.notice("text_column", f"{key} holds text, bytes or nothing, and is ignored.", key)
        elif key == ACTION or key.startswith("observation"):
            # Any other feature keeps its axes, as a point cloud for a user's own policy must.
            keeps_axes = len(group) == 1 and key not in _VECTORS
            shape = first.shape if keeps_axes else (sum(math.prod(part.shape) for part in group),)
            specs[key] = FeatureSpec(Feature(vector_type(key), shape), group)
        elif key not in _BOOKKEEPING:
            unused.append(key)

    if ACTION not in specs:
        _refuse_no_action(unused, [key for key in specs if "action" in key], renames, findings)
    elif STATE not in specs and (states := [key for key in unused if key.split(".")[0] == "state"]):
        flag = _flag_to_make({STATE: states}, renames, findings)
        findings.notice(
            "unused_state", f"There is no {STATE}. To use {abridge(states)}, add {flag}", warn=True
        )
    return specs, seen


def _without(groups: _Groups, patterns: Sequence[str]) -> _Groups:
    dropped = {name for pattern in patterns for name in matching(groups, pattern)}
    return {name: group for name, group in groups.items() if name not in dropped}


def _join(groups: _Groups, concat: Mapping[str, Sequence[str]], findings: Findings) -> _Groups:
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


def _rename(groups: _Groups, rename_map: Mapping[str, str]) -> _Groups:
    origins: dict[str, str] = {}
    for name in groups:
        key = rename_map.get(name, name)
        if origins.setdefault(key, name) != name:
            raise UserError(
                f"The rename map gives {origins[key]} and {name} the same name, {key}. "
                "Rename one differently, or join them with --dataset.concat_features."
            )
    return {key: groups[name] for key, name in origins.items()}


def _as_for(robot: Robot, groups: _Groups, mentioned: set[str], findings: Findings) -> _Groups:
    plain = [name for name in groups if name not in mentioned]
    # A column of another robot that has the policy's name means what that says.
    displaces = not findings.config.new_robot
    keys = [key for key in robot.made if key not in groups or (displaces and key in plain)]
    made, *others = (
        {key: list(origin.columns) for key, origin in reading.items() if list(origin.columns) != [key]}
        for reading in robot.readings(plain, keys)
    )
    if disputed := [key for other in others for key in made | other if made.get(key) != other.get(key)]:
        raise UserError(
            f"The checkpoint's datasets made {disputed[0]} in different ways, and {findings.name} fits several. "
            f"Say which of its columns that is, as in {findings.flag('rename_map', {'COLUMN': disputed[0]})}"
        )
    if made:
        steps = "; ".join(f"{key} is {' + '.join(names)}" for key, names in made.items())
        log.info("%s is read as the checkpoint's data was: %s.", findings.name, steps)
    used = {name for names in made.values() for name in names}
    kept = {name: group for name, group in groups.items() if name not in used and name not in made}
    return kept | {key: tuple(groups[name][0] for name in names) for key, names in made.items()}


def _refuse_no_action(
    unused: list[str], observed: list[str], renames: Sequence[Mapping[str, str]], findings: Findings
) -> None:
    message = f"{findings.name} has no feature named {ACTION}."
    likely = [key for key in unused if "action" in key.lower() and not key.startswith("annotation")]
    if not (candidates := likely or unused + observed):
        findings.fault("no_action", message, "Training needs demonstrated actions")
        return
    # Any other column, such as a reward, would train as well, and mean nothing.
    parts = [key for key in likely if key.startswith("action.")] or likely[:1] or ["COLUMN"]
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
