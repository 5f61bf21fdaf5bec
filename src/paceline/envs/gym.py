"""Any Gymnasium environment, with observations named as LeRobot names them."""

import os
import sys
from collections.abc import Collection, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.envs.opengl import OwnContext, select_egl_device
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, Observation

_Path = tuple[str, ...]  # the keys that lead to an array in nested dictionaries

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


def make(gym_id: str, **kwargs: Any) -> Any:
    """`gymnasium.make`, which tells a wrong id or argument from a failure."""
    try:
        return gymnasium.make(gym_id, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, TypeError) as error:
        raise UserError(
            f"Gymnasium can't make {gym_id}: {error}\nCheck --env.task and --env.kwargs. "
            "An id that a package registers is written module:id."
        ) from error


class GymSimulator(Simulator):
    def __init__(self, config: EnvConfig) -> None:
        assert config.task  # see `check_settings`
        if ":" in config.task and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # for the user's own module; last, so that it hides no library
        select_egl_device()
        self._context = OwnContext()
        self._context.restore()
        self.env = make(config.task, **config.kwargs)
        if self.env.render_mode is None and "rgb_array" in self.env.metadata.get("render_modes", ()):
            self.close()
            self.env = make(config.task, **config.kwargs | {"render_mode": "rgb_array"})
        length = config.episode_length or self.env.spec.max_episode_steps
        if length is None:
            raise UserError(f"{config.task} has no step limit. Pass --env.episode_length.")
        if self.env.spec.max_episode_steps not in (None, length):
            spec = self.env.spec
            self.close()
            self.env = gymnasium.make(spec, max_episode_steps=length)

        self._paths: dict[str, _Path] = {}
        self._features: dict[str, Feature] = {}
        for path, space in _leaves(self.env.observation_space):
            for key in _keys(path, space):
                self._paths[key] = path
                self._features[key] = _feature(key, space)
        self.spec = SimulatorSpec(
            tasks=[Task(config.task, length)],
            features=self._features | {ACTION: _action_feature(self.env.action_space)},
            video_fps=self.env.metadata.get("render_fps"),
            can_film=self.env.render_mode == "rgb_array",
            gives_prompts=hasattr(self.env.unwrapped, "task_description"),
        )

    def reset(self, start: EpisodeStart) -> str | None:
        self._context.restore()
        self._observed, _ = self.env.reset(seed=start.seed)
        return self.env.unwrapped.task_description if self.spec.gives_prompts else None

    def step(self, action: np.ndarray) -> Outcome:
        space = self.env.action_space
        command: Any
        if isinstance(space, spaces.Discrete):
            command = int(np.clip(np.rint(action[0]), space.start, space.start + space.n - 1))
        else:
            command = action.reshape(space.shape).astype(space.dtype)
        self._context.restore()
        self._observed, reward, terminated, truncated, info = self.env.step(command)
        success = info.get("is_success", info.get("success"))
        return Outcome(
            float(reward), bool(terminated or truncated), None if success is None else bool(success)
        )

    def observe(self, keys: Collection[str]) -> Observation:
        observation = {}
        for key in keys:
            values = np.array(reduce(getitem, self._paths[key], self._observed))
            observation[key] = values if self._features[key].type is FeatureType.VISUAL else values.ravel()
        return observation

    def film(self) -> np.ndarray:
        self._context.restore()
        return np.array(self.env.render())

    def close(self) -> None:
        self._context.restore()
        self.env.close()


def _leaves(space: spaces.Space, path: _Path = ()) -> Iterator[tuple[_Path, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for name, child in space.items():
            yield from _leaves(child, (*path, name))
    elif space.shape is not None:
        yield path, space


def _is_image(space: spaces.Space) -> bool:
    return space.dtype == np.uint8 and len(space.shape or ()) == 3


def _keys(path: _Path, space: spaces.Space) -> tuple[str, ...]:
    match path:
        case () | ("pixels",) if _is_image(space):
            return ("observation.image",)
        case ():
            # Nothing tells the robot's share of a bare vector from the world's.
            return (STATE, ENV_STATE)
        case ("agent_pos",):
            return (STATE,)
        case ("pixels", name):
            return (f"observation.images.{name}",)
    return ("observation." + ".".join(path).removeprefix("observation."),)


def _feature(key: str, space: spaces.Space) -> Feature:
    shape = space.shape or ()
    if _is_image(space):
        return camera(*shape)
    return Feature(FeatureType.ENV if key == ENV_STATE else FeatureType.STATE, (int(np.prod(shape)),))


def _action_feature(space: spaces.Space) -> Feature:
    if not isinstance(space, spaces.Box | spaces.Discrete):
        raise UserError(f"The simulator's actions are a {type(space).__name__}. Wrap it to take a Box.")
    return Feature(FeatureType.ACTION, (int(np.prod(space.shape or ())),))
