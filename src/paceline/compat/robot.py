"""The robot in a pretrained_model folder: whole in a file of ours, and as steps of LeRobot's processors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from paceline.compat.adapters.base import Json, step
from paceline.compat.files import OUR_NAME, damaged, read_json, write_json
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import decode, encode
from paceline.errors import UserError
from paceline.features import ACTION, FeatureType
from paceline.policies.relative import is_relative
from paceline.robot import Origin, Recording, Robot

ROBOT_FILE = "paceline_robot.json"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor", "policy_postprocessor"
RENAMER = "rename_observations_processor"
_RESIZER, _REORDERER = "image_crop_resize_processor", "joint_reorder_processor"
_MARK = {"added_by": "paceline"}
# LeRobot's commands replace the map of a step with the registry's name by their --rename_map, empty by default.
_FIXED_RENAMER = "lerobot.processor.rename_processor.RenameObservationsProcessorStep"


def write_robot(folder: Path, config: PolicyConfig, robot: Robot) -> None:
    """Add it to a folder that already holds the policy's config and processors."""
    write_json(folder / ROBOT_FILE, encode(robot))
    recording = _first_recording(config, robot)
    before, after = (read_json(folder / f"{name}.json") for name in (PREPROCESSOR, POSTPROCESSOR))
    renames = _renames(config, robot)
    own = [each for each in before["steps"] if each.get("registry_name") != RENAMER]
    before["steps"] = [*_renaming_steps(renames), *_input_steps(config, robot), *own]
    if places := recording[ACTION].places:
        after["steps"].append(step(_REORDERER, observation_indices={}, action_indices=places) | _MARK)
        fields = read_json(folder / "config.json")
        if names := fields.get("action_feature_names"):
            # LeRobot's robots take these for the names of what leaves the postprocessor.
            write_json(folder / "config.json", fields | {"action_feature_names": [names[i] for i in places]})
    write_json(folder / f"{PREPROCESSOR}.json", before)
    write_json(folder / f"{POSTPROCESSOR}.json", after)


def why_lerobot_refuses(config: PolicyConfig, robot: Robot) -> str | None:
    """What training did that none of LeRobot's steps can, and that would pass unnoticed there."""
    if config.builtin and getattr(config, "sampling_temperature", 1) != 1:
        return "it has no sampling_temperature, so delete that from a copy of config.json to sample at 1"
    return _why_no_ensemble(config) or _why_no_steps(config, robot)


def _why_no_ensemble(config: PolicyConfig) -> str | None:
    if is_relative(config) and config.ensembling_coefficient is not None:
        return "LeRobot's temporal ensemble would average relative actions that start from different states"
    return None


def _why_no_steps(config: PolicyConfig, robot: Robot) -> str | None:
    recording = _first_recording(config, robot)
    if joined := [
        f"{key} is {' + '.join(each.columns)}" for key, each in recording.items() if len(each.columns) > 1
    ]:
        return f"{', '.join(joined)}, and LeRobot can't join or split columns"
    inputs = config.input_features
    if robot.image_size and config.cameras:
        for key, feature in inputs.items():
            if ("image" in key) != (feature.type is FeatureType.VISUAL):
                return f"the cameras are resized, and LeRobot would go by the word image, which misleads for {key}"
    # LeRobot drops what lacks this prefix. Of missing features, it lets only a camera pass, and only beside another.
    dropped = [
        key for key in inputs if not all(name.startswith("observation.") for name in recording[key].columns)
    ]
    if dropped and (config.pads_vectors or not config.builtin) and {*dropped} < {*config.cameras}:
        return f"LeRobot would go on without the camera {next(iter(recording[dropped[0]].columns))}"
    return None


def _first_recording(config: PolicyConfig, robot: Robot) -> Recording:
    """A pipeline has one order of joints, so of a mixture LeRobot gets the first dataset's."""
    first, *_ = robot.recordings or ({},)
    return {key: first.get(key, Origin({key: None})) for key in (*config.input_features, ACTION)}


def _renames(config: PolicyConfig, robot: Robot) -> dict[str, str]:
    first = _first_recording(config, robot)
    alike = [
        each
        for each in robot.recordings
        if all(each[key].order == first[key].order for key in first if key in each)
    ]
    renames: dict[str, str] = {}
    for recording in (first, *alike):
        for key in config.input_features.keys() & recording.keys():
            if len(recording[key].columns) == 1:
                renames.setdefault(next(iter(recording[key].columns)), key)
    return {old: new for old, new in sorted((robot.rename_map | renames).items()) if old != new}


def _renaming_steps(renames: Mapping[str, str]) -> list[Json]:
    """By way of names that nothing else has, so that the result is one with and without a repeated --rename_map."""
    usual = step(RENAMER, rename_map=dict(renames))
    hidden = {
        old: f"observation.renamed.{i}" for i, old in enumerate(renames) if old.startswith("observation.")
    }
    if not hidden:
        return [usual]
    first, last = (
        {"class": _FIXED_RENAMER, "config": {"rename_map": pairs}} | _MARK
        for pairs in (hidden, {name: renames[old] for old, name in hidden.items()})
    )
    return [first, usual, last]


def _input_steps(config: PolicyConfig, robot: Robot) -> Iterator[Json]:
    # LeRobot stops at a step that it doesn't know, and prints its name.
    if reason := _why_no_ensemble(config):
        yield step(f"This policy can't run in LeRobot: {reason}. Use paceline.load_policy") | _MARK
    if reason := _why_no_steps(config, robot):
        name = (
            f"This policy can't run in LeRobot: {reason}. Use paceline.load_policy. If your robot gives the "
            f"policy's own features, as config.json lists them, delete this step from a copy of {PREPROCESSOR}.json"
        )
        yield step(name) | _MARK
    if robot.image_size and config.cameras:
        yield step(_RESIZER, crop_params_dict=None, resize_size=list(robot.image_size)) | _MARK
    orders = {
        key: list(origin.order) for key, origin in _first_recording(config, robot).items() if origin.order
    }
    if orders:
        action = orders.pop(ACTION, None)
        yield step(_REORDERER, observation_indices=orders, action_indices=action) | _MARK


def policy_steps(steps: list[Json]) -> list[Json]:
    """A saved pipeline without what `write_robot` added, for batches that have been through all that."""
    return [each for each in steps if not _MARK.items() <= each.items()]


def take_robot(folder: Path, config: PolicyConfig, before: list[Json], after: list[Json]) -> Robot:
    """The folder's robot. The steps that it stands for are removed from `before` and `after`."""
    if (folder / ROBOT_FILE).exists():
        before[:], after[:] = policy_steps(before), policy_steps(after)
        try:
            return decode(Robot, read_json(folder / ROBOT_FILE))
        except UserError as error:
            raise damaged(folder / ROBOT_FILE, error) from error
    robot = _from_steps(config, before, after)
    if (settings := folder / OUR_NAME).exists():
        robot = _with_settings(robot, read_json(settings).get("dataset", {}))
    names = getattr(config, "action_feature_names", None) or ()
    if names and not all(re.fullmatch(r"(.*\.)?\d+", name) for name in names):
        robot = replace(robot, joints={ACTION: tuple(in_policy_order(robot, names))})
    return robot


def in_policy_order(robot: Robot, names: list[str]) -> list[str]:
    """The action's names, from config.json."""
    orders = [origin.order for origin in robot.origins(ACTION)]
    return [names[place] for place in orders[0]] if orders and orders[0] else names


def _from_steps(config: PolicyConfig, before: list[Json], after: list[Json]) -> Robot:
    """Of a checkpoint that LeRobot wrote, maybe by fine-tuning one of ours. Its own policies run their own steps."""
    renames: dict[str, str] = {}
    orders: dict[str, tuple[int, ...]] = {}
    size = None
    for each in list(before):
        name, settings = each.get("registry_name"), each.get("config", {})
        if name == RENAMER:
            later = settings.get("rename_map", {})
            renames = later | {old: later.get(new, new) for old, new in renames.items()}
        elif config.runs_saved_pipelines:
            continue
        elif name == _RESIZER and not settings.get("crop_params_dict") and size is None:
            size = settings.get("resize_size")
            before.remove(each)
        elif name == _REORDERER and not orders and (orders := _orders(config, settings, after)):
            before.remove(each)
        else:
            break
    sources = {new: old for old, new in renames.items() if new in orders}
    recording = {key: Origin({sources.get(key, key): None}, order=order) for key, order in orders.items()}
    return Robot(image_size=size and tuple(size), recordings=(recording,) * bool(orders), rename_map=renames)


def _orders(config: PolicyConfig, settings: Json, after: list[Json]) -> dict[str, tuple[int, ...]]:
    """Nothing, unless the step only reorders, and the last of `after` puts the action back."""
    given = settings.get("observation_indices", {}) | {ACTION: settings.get("action_indices")}
    orders = {key: tuple(order) for key, order in given.items() if order and key in config.features}
    if any(sorted(order) != [*range(config.features[key].shape[0])] for key, order in orders.items()):
        return {}
    if ACTION in orders:
        places = Origin({}, order=orders[ACTION]).places
        if after[-1] != step(_REORDERER, observation_indices={}, action_indices=places):
            return {}
        after.pop()
    return orders


def _with_settings(robot: Robot, dataset: Json) -> Robot:
    """Format 1 had no file for the robot, but the run's settings say most of it."""
    recordings = []
    for source in dataset.get("sources") or [{}]:
        own = source.get("rename_map", {})
        joins = dataset.get("concat_features", {}) | source.get("concat_features", {})
        recording = {}
        for name, columns in ({name: [name] for name in own if name not in joins} | joins).items():
            key = own.get(name, name)
            if not {*"*?["} & {*"".join(columns)}:  # patterns don't say the order
                recording[robot.rename_map.get(key, key)] = Origin(dict.fromkeys(columns))
        recordings.append(recording)
    size = dataset.get("image_size")
    return replace(robot, image_size=size and tuple(size), recordings=tuple(recordings))
