"""Fit a policy's settings to the features that a dataset offers."""

import json
import logging
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import ACTION, Feature, FeatureType

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=PolicyConfig)

_FILLER_WORDS = {"observation", "image", "images", "cam", "camera", "rgb"}
_ON_THE_ARM = {"wrist", "hand", "gripper"}


def bind_features(
    config: Config,
    features: Mapping[str, Feature],
    *,
    rename_map: Mapping[str, str] | None = None,
    allow_new_sizes: bool = False,
) -> Config:
    """A copy of `config` that reads `features`, or those of them that it already names.

    `features` have been renamed by `rename_map`, which only helps to suggest another.
    """
    if ACTION not in features:
        raise UserError(f"No feature is named {ACTION!r}. Rename one of {list(features)} with --rename_map.")
    offered = {key: feature for key, feature in features.items() if key != ACTION}
    inputs = _named_inputs(config, offered, rename_map or {}) if config.input_features else offered
    bound = replace(config, input_features=inputs, output_features={ACTION: features[ACTION]})
    bound.check_features()

    read = bound.windows().offsets
    if unread := [key for key in offered if key not in read]:
        logger.info("The policy doesn't read %s.", ", ".join(unread))
    bound = replace(bound, input_features={key: inputs[key] for key in inputs if key in read})
    _check_shapes(config, bound, allow_new_sizes)
    return bound


def _named_inputs(
    config: PolicyConfig,
    offered: Mapping[str, Feature],
    rename_map: Mapping[str, str],
) -> dict[str, Feature]:
    """The offered features that `config` names, in its order, which is the order of its weights."""
    read = config.windows().offsets
    missing = [key for key in config.input_features if key in read and key not in offered]
    spare = {key: feature for key, feature in offered.items() if key not in config.input_features}
    sources = {target: source for source, target in rename_map.items()}
    if pairs := _pair_up({key: config.input_features[key] for key in missing}, spare):
        suggestion = {**rename_map, **{sources.get(have, have): want for have, want in pairs.items()}}
        raise UserError(
            f"The policy reads {', '.join(missing)}, but the data has {', '.join(spare)}. "
            f"If these pairs are right, add:\n  --rename_map={shlex.quote(json.dumps(suggestion))}"
        )
    has_camera = any(key in offered for key in config.cameras)
    if needed := [key for key in missing if key not in config.cameras or not has_camera]:
        raise UserError(
            f"The policy reads {', '.join(needed)}, but the data has only {', '.join(offered)}. "
            "Use data that has it, or name its counterpart with --rename_map."
        )
    if missing and config.pretrained_path is None:
        raise UserError(
            f"--policy.input_features names {', '.join(missing)}, which the data doesn't have. Correct it, or "
            "take the data's with --policy.input_features=null."
        )
    if missing:
        logger.warning("The data has no %s: the policy goes on with fewer cameras.", ", ".join(missing))
    return {key: offered[key] for key in config.input_features if key in offered}


def _pair_up(wanted: Mapping[str, Feature], spare: Mapping[str, Feature]) -> dict[str, str]:
    """Spare name -> wanted name, for cameras and for vectors of one size.

    Names that share words come first, then cameras that are both on the arm or both off it.
    """

    def likeness(pair: tuple[str, str]) -> tuple[int, bool]:
        have, want = (set(re.findall(r"[a-z]+|\d+", key.lower())) - _FILLER_WORDS for key in pair)
        same_mount = bool(have & _ON_THE_ARM) == bool(want & _ON_THE_ARM)
        return len(have & want), same_mount

    def fits(have: Feature, want: Feature) -> bool:
        return (
            have.type is FeatureType.VISUAL if want.type is FeatureType.VISUAL else have.shape == want.shape
        )

    candidates = [(have, want) for want in wanted for have in spare if fits(spare[have], wanted[want])]
    pairs: dict[str, str] = {}
    for have, want in sorted(candidates, key=likeness, reverse=True):
        if have not in pairs and want not in pairs.values():
            pairs[have] = want
    return pairs


def _check_shapes(config: PolicyConfig, bound: PolicyConfig, allow_new_sizes: bool) -> None:
    for key, feature in bound.features.items():
        before = config.features.get(key, feature)
        if (before.type is FeatureType.VISUAL) != (feature.type is FeatureType.VISUAL):
            raise UserError(
                f"{key} is {before.type} for the policy and {feature.type} in the data. Check --rename_map."
            )
        if before.shape == feature.shape:
            continue
        change = f"{key} has the shape {feature.shape} in the data and {before.shape} in the policy."
        if config.pretrained_path is None:
            raise UserError(f"{change} Correct --policy.input_features or --policy.output_features.")
        if feature.type is FeatureType.VISUAL or allow_new_sizes or config.pads_vectors:
            logger.warning("%s The data's applies.", change)
        else:
            raise UserError(
                f"{change} Add --finetune.restart_resized=true to start afresh the tensors that depend on it."
            )
