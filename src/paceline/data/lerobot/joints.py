"""Joints are matched by name: between the datasets of a mixture, and with the checkpoint that is fine-tuned."""

import math
from dataclasses import replace
from itertools import count, islice

from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.selection import FeatureSpec
from paceline.data.lerobot.source import Source
from paceline.errors import UserError
from paceline.features import ACTION, STATE
from paceline.formatting import abridge
from paceline.robot import Origin, Robot


def match_joints(
    sources: list[Source], config: DatasetConfig, robot: Robot, is_own: bool = False
) -> dict[str, tuple[str, ...]]:
    """Give each source's features the policy's order of joints, and return the policy's names for them.

    `is_own` says that `robot` is this very run's, so that each source has its own recording there.
    """
    _check_maps(sources, config)
    matched = {}
    for key in sources[0].specs:
        ours, owner, before = robot.joints.get(key, ()), "the checkpoint", robot
        named = [source.specs[key].names for source in sources if source.specs[key].names]
        if key == STATE and not ours and named:
            # Of LeRobot's checkpoints some name the action's joints alone, which most robots also observe.
            actions = robot.joints.get(ACTION, ())
            ours = actions if not robot.fps and {*actions} == {*named[0]} else ()
        other_robots: list[tuple[str, ...]] = []
        for number, source in enumerate(sources):
            spec, joint_map = source.specs[key], config.joint_map | source.config.joint_map
            is_new = config.new_robot or source.config.new_robot
            origins = (before.of_source(number, len(sources)) if is_own else before).origins(key)
            names = [joint_map.get(joint, joint) for joint in spec.names]
            if len(set(names)) < len(names):
                raise UserError(f"The joint_map gives two joints of {key} one name. Map each to its own.")
            # A map leads to the policy's names; without one, the data may be spelt as it was in training.
            spellings = [origin.joints for origin in origins]
            candidates = [ours, *spellings] if names != spec.names else [*spellings, ours]
            if wanted := next((each for each in (*candidates, *other_robots) if {*each} == {*names}), None):
                order = [names.index(name) for name in wanted]
            elif names and ours and not is_new:
                raise _refusal(key, source, spec.names, names, ours, owner)
            else:
                order = [] if is_new or spec.is_camera else _by_position(spec, origins)
                if names and (not ours or number == 0):
                    ours = tuple(names[place] for place in order or range(len(names)))
                    owner, before = str(source.findings.name), Robot() if is_new else before
            source.specs[key] = replace(spec, order=None if order == sorted(order) else tuple(order))
            if names and {*spec.names} != {*ours}:
                other_robots.append(source.specs[key].origin.joints)
        if named:
            matched[key] = ours
    return matched


def _by_position(spec: FeatureSpec, origins: list[Origin]) -> list[int]:
    """Where names don't tell, columns go by their own, and joints by where the checkpoint's data had them."""
    places = count()
    spans = {column.name: [*islice(places, math.prod(column.shape))] for column in spec.columns}
    alike = [origin for origin in origins if origin.columns.keys() == spans.keys()]
    joined = [place for name in (alike[0].columns if alike else spans) for place in spans[name]]
    order = next((origin.order for origin in alike or origins), None)
    return [joined[place] for place in order] if order and len(order) == len(joined) else joined


def _check_maps(sources: list[Source], config: DatasetConfig) -> None:
    for joint_map, users in [
        (config.joint_map, sources),
        *((each.config.joint_map, [each]) for each in sources),
    ]:
        specs = (spec for source in users for spec in source.specs.values())
        known = dict.fromkeys(joint for spec in specs for joint in spec.names)
        if unknown := [name for name in joint_map if name not in known]:
            raise UserError(
                f"The joint_map names {abridge(unknown)}, which the data doesn't have. "
                + (
                    f"Its joints are {abridge(known, 30)}."
                    if known
                    else "Its joints have no names: leave it out."
                )
            )


def _refusal(
    key: str, source: Source, recorded: list[str], names: list[str], ours: tuple[str, ...], owner: str
) -> UserError:
    findings = source.findings
    strange = [old for old, new in zip(recorded, names, strict=True) if new not in ours]
    lacking = [name for name in ours if name not in names]
    lines = [
        f"{key} has other joints in {findings.name} than in {owner}.",
        *([f"  Only in {findings.name}: {abridge(strange, 12)}"] if strange else []),
        *([f"  Only in {owner}: {abridge(lacking, 12)}"] if lacking else []),
    ]
    if len(strange) == len(lacking):
        pairs = source.config.joint_map | dict(zip(strange, lacking, strict=True))
        lines.append(
            f"If they are the same joints, and these pairs are right, add {findings.flag('joint_map', pairs)}"
        )
    lines.append(
        f"If it is another robot, whose joints go by position, add {findings.flag('new_robot', True)}"
    )
    return UserError("\n".join(lines))
