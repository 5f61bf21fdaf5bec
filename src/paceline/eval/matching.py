"""Whether a simulator offers what a policy reads, and takes what it predicts."""

import json
import logging
import math
import shlex
from collections.abc import Mapping
from dataclasses import replace

from paceline.config.evaluation import EnvConfig
from paceline.config.policy import PolicyConfig
from paceline.envs.interface import SimulatorSpec
from paceline.envs.registry import SUITES
from paceline.errors import UserError
from paceline.features import ACTION, Feature, FeatureType
from paceline.inference.translation import Translator
from paceline.policies.features import bind_features
from paceline.robot import Robot

logger = logging.getLogger(__name__)


def match_features(
    policy: PolicyConfig,
    env: EnvConfig,
    spec: SimulatorSpec,
    robot: Robot,
    rename_map: Mapping[str, str],
) -> Translator:
    features = spec.features
    if features[ACTION].shape != policy.output_features[ACTION].shape:
        raise UserError(
            f"The policy predicts actions of {policy.action_dim} numbers, and --env.type={env.type} takes "
            f"{features[ACTION].shape[0]}. Choose the simulator that the demonstrations came from."
        )
    offered = {name: feature for name, feature in features.items() if name != ACTION}
    translator = Translator(policy, robot, offered, rename_map)
    if missing := {key: policy.input_features[key] for key in translator.missing}:
        spare = {name: feature for name, feature in offered.items() if name not in translator.names}
        raise UserError(
            f"The policy reads {', '.join(missing)}, but --env.type={env.type} offers only "
            f"{', '.join(offered)}. {_remedy(missing, spare, rename_map)}"
        )
    for key in translator.origins:
        if misfit := translator.misfit(key, {name: feature.shape for name, feature in offered.items()}):
            name, shape = misfit
            raise _wrong_shape(key, Feature(policy.input_features[key].type, shape), env, spec, offered[name])
    return translator


def compare_frame_rates(robot: Robot, env: EnvConfig, fps: float | None) -> None:
    """No refusal: datasets that were recorded in a simulator often state another rate, and then all is well."""
    if fps and robot.fps and not math.isclose(robot.fps, fps, rel_tol=1e-3):
        logger.warning(
            "The policy was trained at %g fps, and --env.type=%s takes %g actions a second. Unless the data was "
            "recorded there, the policy moves at another speed than it learnt, and is scored so.",
            robot.fps,
            env.type,
            fps,
        )


def without_unused_inputs(
    policy: PolicyConfig, features: Mapping[str, Feature], robot: Robot, rename_map: Mapping[str, str]
) -> PolicyConfig:
    """A VLA that LeRobot has fine-tuned still lists its base model's features, whatever the data had."""
    if not policy.pads_vectors or robot.fps is not None:  # our own training lists only what it read
        return policy
    translator = Translator(policy, robot, features, rename_map)
    if not any(key in translator.origins for key in policy.cameras):
        return policy
    offered = {name: feature for name, feature in features.items() if name not in translator.names}
    for key, origin in translator.origins.items():
        is_made = len(origin.columns) > 1 or (key in policy.cameras and robot.image_size)
        offered[key] = policy.input_features[key] if is_made else features[next(iter(origin.columns))]
    offered = {key: feature for key, feature in offered.items() if key not in translator.missing}
    return replace(
        bind_features(policy, offered, rename_map=rename_map), output_features=policy.output_features
    )


def _remedy(missing: Mapping[str, Feature], spare: dict[str, Feature], rename_map: Mapping[str, str]) -> str:
    suggestion = dict(rename_map)
    for key, feature in missing.items():
        alike = [name for name, other in spare.items() if _is_camera(other) == _is_camera(feature)]
        alike = [name for name in alike if _is_camera(feature) or spare[name].shape == feature.shape]
        if not alike:
            return "Check --env.type, --env.task and --env.obs_type."
        suggestion[alike[0]] = key
        del spare[alike[0]]
    return f"If these pairs are right, add:\n  --rename_map={shlex.quote(json.dumps(suggestion))}"


def _wrong_shape(
    key: str, wanted: Feature, env: EnvConfig, spec: SimulatorSpec, offered: Feature
) -> UserError:
    remedy = "Check --env.type, --env.task, --env.obs_type and --rename_map."
    if _is_camera(wanted) and _is_camera(offered) and wanted.shape[0] == offered.shape[0]:
        size = dict(zip(spec.size_kwargs, wanted.shape[1:], strict=False))
        remedy = "Give the simulator's camera that size with --env.kwargs"
        remedy += f"={shlex.quote(json.dumps(size))}" if size else "."
        if env.type in SUITES:
            remedy = "Add --env.observation_height={} --env.observation_width={}".format(*wanted.shape[1:])
    return UserError(
        f"{key} has the shape {offered.shape} in the simulator and {wanted.shape} in the policy. {remedy}"
    )


def _is_camera(feature: Feature) -> bool:
    return feature.type is FeatureType.VISUAL
