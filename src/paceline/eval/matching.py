"""Whether a simulator offers what a policy reads, and takes what it predicts."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace

from paceline.config.evaluation import EnvConfig
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.eval.agent import observed_keys
from paceline.features import ACTION, Feature, FeatureType
from paceline.policies.features import bind_features

_SIZE_KWARGS = {
    "pusht": '{{"observation_height": {0}, "observation_width": {1}}}',
    "aloha": '{{"observation_height": {0}, "observation_width": {1}}}',
    "demo": '{{"image_size": {0}}}',
}


def match_features(
    policy: PolicyConfig, env: EnvConfig, features: Mapping[str, Feature], rename_map: Mapping[str, str]
) -> dict[str, str]:
    """The simulator's name -> the policy's, for each observation that the policy reads."""
    if features[ACTION].shape != policy.output_features[ACTION].shape:
        raise UserError(
            f"The policy predicts actions of {policy.action_dim} numbers, and --env.type={env.type} takes "
            f"{features[ACTION].shape[0]}. Choose the simulator that the demonstrations came from."
        )
    sources = {key: key for key in features if key != ACTION and key not in rename_map}
    sources |= {rename_map[key]: key for key in features if key != ACTION and key in rename_map}
    wanted = observed_keys(policy)
    if missing := {key: policy.input_features[key] for key in wanted if key not in sources}:
        spare = {source: features[source] for key, source in sources.items() if key not in wanted}
        raise UserError(
            f"The policy reads {', '.join(missing)}, but --env.type={env.type} offers only "
            f"{', '.join(sources)}. {_remedy(missing, spare, rename_map)}"
        )
    for key in wanted:
        _check_shape(key, policy, env, features[sources[key]])
    return {sources[key]: key for key in wanted}


def without_unused_inputs(
    policy: PolicyConfig, features: Mapping[str, Feature], rename_map: Mapping[str, str]
) -> PolicyConfig:
    """A VLA that LeRobot has fine-tuned still lists its base model's features, whatever the data had."""
    offered = {rename_map.get(key, key): feature for key, feature in features.items()}
    if not policy.pads_vectors or not any(key in offered for key in policy.cameras):
        return policy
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


def _check_shape(key: str, policy: PolicyConfig, env: EnvConfig, offered: Feature) -> None:
    wanted = policy.input_features[key]
    if wanted.shape == offered.shape:
        return
    remedy = "Check --env.type, --env.task and --rename_map."
    if _is_camera(wanted) and _is_camera(offered) and wanted.shape[0] == offered.shape[0]:
        if policy.resizes_images:
            return
        remedy = "Give the simulator's camera that size with --env.kwargs"
        remedy += (
            f"='{_SIZE_KWARGS[env.type].format(*wanted.shape[1:])}'" if env.type in _SIZE_KWARGS else "."
        )
    raise UserError(
        f"{key} has the shape {offered.shape} in the simulator and {wanted.shape} in the policy. {remedy}"
    )


def _is_camera(feature: Feature) -> bool:
    return feature.type is FeatureType.VISUAL
