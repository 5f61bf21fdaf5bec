"""Joints are matched by name: between the datasets of a mixture, and with the checkpoint that is fine-tuned."""

from dataclasses import replace

from paceline.config.dataset import DatasetConfig
from paceline.data.findings import abridge
from paceline.data.source import Source
from paceline.errors import UserError
from paceline.features import ACTION, STATE
from paceline.robot import Robot


def match_joints(sources: list[Source], config: DatasetConfig, robot: Robot) -> dict[str, tuple[str, ...]]:
    """Give each source's recipes the policy's order of joints, and return the policy's names for them."""
    _check_maps(sources, config)
    matched = {}
    for key in sources[0].recipes:
        named = [source for source in sources if key in source.recipes and source.recipes[key].is_named]
        ours, owner = robot.joints.get(key, ()), "the checkpoint"
        if key == STATE and not ours and named:
            # Of LeRobot's checkpoints some name the action's joints alone, which most robots also observe.
            actions = robot.joints.get(ACTION, ())
            ours = actions if not robot.fps and {*actions} == {*named[0].recipes[key].joints} else ()
        spellings = [origin.joints for origin in robot.origins(key) if origin.joints]
        for source in named:
            recipe, joint_map = source.recipes[key], config.joint_map | source.config.joint_map
            recorded = recipe.joints
            names = [joint_map.get(joint, joint) for joint in recorded]
            if len(set(names)) < len(names):
                raise UserError(f"The joint_map gives two joints of {key} one name. Map each to its own.")
            # A map leads to the policy's names; without one, the data may be spelt as it was in training.
            candidates = [ours, *spellings] if names != recorded else [*spellings, ours]
            if wanted := next((each for each in candidates if set(each) == set(names)), None):
                order = tuple(map(names.index, wanted))
                source.recipes[key] = replace(recipe, order=None if list(wanted) == names else order)
            elif ours and not (config.new_robot or source.config.new_robot):
                raise _refusal(key, source, recorded, names, ours, owner)
            elif not ours or source is sources[0]:
                ours, owner, spellings = tuple(names), str(source.findings.name), []
            spellings.append(tuple(source.recipes[key].joints))
        if named:
            matched[key] = ours
    return matched


def _check_maps(sources: list[Source], config: DatasetConfig) -> None:
    for joint_map, users in [
        (config.joint_map, sources),
        *((each.config.joint_map, [each]) for each in sources),
    ]:
        recipes = (recipe for source in users for recipe in source.recipes.values() if recipe.is_named)
        known = dict.fromkeys(joint for recipe in recipes for joint in recipe.joints)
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
