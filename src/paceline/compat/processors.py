"""LeRobot's processor files, which hold a checkpoint's statistics and renamed features."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from paceline.compat.adapters import adapter_for
from paceline.compat.adapters.base import TOKENIZER, Json, step
from paceline.compat.files import damaged, open_tensors, read_json, write_json
from paceline.compat.robot import POSTPROCESSOR, PREPROCESSOR, RENAMER, take_robot
from paceline.config.policy import NORMALIZATION_EPSILON, PolicyConfig
from paceline.config.serialization import encode
from paceline.errors import UserError
from paceline.features import Stats
from paceline.policies.builtin import BuiltinConfig
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.pretrained import pack_tokenizer, write_folder
from paceline.robot import Robot

logger = logging.getLogger(__name__)

_NORMALIZER, _UNNORMALIZER = "normalizer_processor", "unnormalizer_processor"


@dataclass
class Processing:
    stat_files: list[Path] = field(default_factory=list)
    robot: Robot = field(default_factory=Robot)
    normalization_mapping: dict[str, str] | None = None
    """The mapping that LeRobot applies, whatever config.json says."""
    tokenizer_name: str | None = None
    """Only if the checkpoint doesn't carry its tokenizer."""
    settings: Json = field(default_factory=dict)
    """The policy's, as its steps apply them. LeRobot's fine-tunes keep the base's steps, whatever config.json says."""
    artifacts: dict[str, str] = field(default_factory=dict)
    """The subfolders and files that steps read, such as the tokenizer, by the setting that names each."""


def _pipelines(config: PolicyConfig) -> dict[str, list[Json]]:
    adapter, modes = adapter_for(config.type), config.normalization_mapping
    normalizer = step(
        _NORMALIZER, eps=NORMALIZATION_EPSILON, features=encode(config.features), norm_map=modes
    )
    device = step("device_processor", device=config.device, float_dtype=None)
    return {
        PREPROCESSOR: [
            step(RENAMER, rename_map={}),
            step("to_batch_processor"),
            *adapter.input_steps(config, device, normalizer),
        ],
        POSTPROCESSOR: [
            step(
                _UNNORMALIZER,
                eps=NORMALIZATION_EPSILON,
                features=encode(config.output_features),
                norm_map=modes,
            ),
            *adapter.output_steps(config),
            step("device_processor", device="cpu", float_dtype=None),
        ],
    }


def write_processors(folder: Path, config: PolicyConfig, stats: Stats) -> None:
    arrays = {
        f"{key}.{name}": np.ascontiguousarray(values, dtype=np.float32)
        for key in config.features
        for name, values in stats.get(key, {}).items()
    }
    if isinstance(config, FlowConfig):
        write_folder(folder / TOKENIZER, config.tokenizer_files or pack_tokenizer(config))
    for pipeline, steps in _pipelines(config).items():
        for index, each in enumerate(steps):
            if each["registry_name"] in (_NORMALIZER, _UNNORMALIZER):
                each["state_file"] = f"{pipeline}_step_{index}_{each['registry_name']}.safetensors"
                save_file(arrays, folder / each["state_file"])
        write_json(folder / f"{pipeline}.json", {"name": pipeline, "steps": steps})


def read_processors(folder: Path, config: PolicyConfig) -> Processing:
    saved = {pipeline: _read_steps(folder / f"{pipeline}.json") for pipeline in (PREPROCESSOR, POSTPROCESSOR)}
    processing, path = Processing(), folder / f"{PREPROCESSOR}.json"
    try:
        processing.robot = take_robot(folder, config, saved[PREPROCESSOR], saved[POSTPROCESSOR])
        # Whether a policy's actions are relative may show in these steps alone.
        fullest = replace(config, use_relative_actions=True) if isinstance(config, BuiltinConfig) else config
        for pipeline, ours in _pipelines(fullest).items():
            path = folder / f"{pipeline}.json"
            known = {each["registry_name"] for each in ours} | set(adapter_for(config.type).older_steps)
            for each in saved[pipeline]:
                name = each.get("registry_name") or each["class"]
                if name not in known and not config.runs_saved_pipelines:
                    raise UserError(
                        f"{path} has the step {name}, which Paceline can't apply. Run this policy in LeRobot."
                    )
                _read_step(folder, name, each, processing)
    except (LookupError, TypeError, AttributeError) as error:
        raise damaged(path, repr(error)) from error
    return processing


def _read_steps(path: Path) -> list[Json]:
    if not isinstance(steps := read_json(path).get("steps"), list):
        raise damaged(path, "it lists no steps")
    return steps


def _read_step(folder: Path, name: str, entry: Json, processing: Processing) -> None:
    if name == "tokenizer_processor" and "max_length" in entry["config"]:
        processing.settings["tokenizer_max_length"] = entry["config"]["max_length"]
    if name in ("relative_actions_processor", "delta_actions_processor"):
        processing.settings["use_relative_actions"] = bool(entry["config"].get("enabled"))
        if entry["config"].get("enabled"):
            processing.settings["relative_exclude_joints"] = list(entry["config"].get("exclude_joints") or [])
            processing.settings["action_feature_names"] = entry["config"].get("action_names")
    if name == _NORMALIZER:
        processing.normalization_mapping = entry["config"]["norm_map"]
    for setting, path in (artifacts := entry.get("artifacts", {})).items():
        if Path(path).is_absolute() or ".." in Path(path).parts or not Path(path).parts:
            raise UserError(
                f"The step {name} in {folder} reads {path!r}, which is no part of the checkpoint."
            )
        processing.artifacts[setting] = path
    if name == "tokenizer_processor" and "tokenizer_name" not in artifacts:
        processing.tokenizer_name = entry["config"].get("tokenizer_name")
    if name in (_NORMALIZER, _UNNORMALIZER) and "state_file" in entry:
        processing.stat_files.append(folder / Path(entry["state_file"]).name)


def read_stats(config: PolicyConfig, processing: Processing) -> Stats:
    stats: Stats = {}
    for tensors in map(open_tensors, processing.stat_files):
        for stored in tensors.keys():  # noqa: SIM118 (not a dict)
            key, _, name = stored.rpartition(".")
            stats.setdefault(key, {})[name] = tensors.get_tensor(stored).float().numpy().copy()
    _keep_renamed_raw(config, processing.robot.rename_map, stats)
    return stats


def _keep_renamed_raw(config: PolicyConfig, rename_map: Mapping[str, str], stats: Stats) -> None:
    """LeRobot 0.6.1 doesn't rename statistics, so a policy that it trained has seen renamed features raw."""
    for source, target in rename_map.items():
        feature = config.input_features.get(target)
        if feature and target not in stats and "mean" in stats.get(source, {}):
            if config.normalization_mapping[feature.type] != "IDENTITY":
                logger.warning(
                    "LeRobot trained this checkpoint on unnormalized %s; its statistics say so.", target
                )
            neutral = {"mean": 0, "std": 1, "min": -1, "max": 1, "q01": -1, "q99": 1, "q10": -1, "q90": 1}
            stats[target] = {
                name: np.full_like(stats[source]["mean"], value) for name, value in neutral.items()
            }
