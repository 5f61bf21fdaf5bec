"""What gym-pusht and gym-aloha have in common: their settings."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.config.evaluation import EnvConfig
from paceline.config.fields.section import one_of
from paceline.envs.gym import make
from paceline.errors import UserError
from paceline.features import ACTION, Feature

SIZE_KWARGS = ("observation_height", "observation_width")


def make_unwrapped(
    config: EnvConfig, tasks: Sequence[str], video_size: tuple[int, int], **kwargs: Any
) -> Any:
    """The bare environment of `config.task`, or of the first of `tasks`, with no step limit."""
    one_of(tasks, config, "env.", "task")
    if "obs_type" in config.kwargs:
        raise UserError("--env.kwargs can't hold obs_type. Use --env.obs_type.")
    package = f"gym_{config.type}"
    importlib.import_module(package)
    size = {
        "visualization_height": config.visualization_height or video_size[0],
        "visualization_width": config.visualization_width or video_size[1],
    }
    return make(f"{package}/{config.task or tasks[0]}", **size | config.kwargs | kwargs).unwrapped


def offered(
    features: dict[str, Feature], config: EnvConfig, obs_types: Mapping[str, Sequence[str]]
) -> dict[str, Feature]:
    """The features that `config.obs_type` leaves."""
    one_of(obs_types, config, "env.", "obs_type")
    if config.obs_type is None:
        return features
    return {key: features[key] for key in (*obs_types[config.obs_type], ACTION)}
