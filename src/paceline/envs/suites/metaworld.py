"""Meta-World: fifty tasks for a Sawyer arm, each with a scripted expert."""

import difflib
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.envs.gym_packages import offered
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.envs.opengl import mend_viewer, select_egl_device
from paceline.envs.suites.common import chosen_ids, listed, options, seeded_globally
from paceline.envs.suites.metaworld_tasks import BY_DIFFICULTY, NAMES, own_instruction, trained_instructions
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, Observation

IMAGE = "observation.image"
_OBS_TYPES = {
    "pixels_agent_pos": (IMAGE, STATE),
    "environment_state_agent_pos": (ENV_STATE, STATE),
    "pixels": (IMAGE,),
    "pixels_task": (IMAGE, STATE, ENV_STATE),
}
_STEPS, _SIZE, _RAW = 500, 480, 39
_LEROBOTS_SEED = 42
_JOINTS = {
    STATE: ("eef.x", "eef.y", "eef.z", "gripper.opening"),
    ACTION: ("eef.delta.x", "eef.delta.y", "eef.delta.z", "gripper.command"),
}


class MetaWorld(Simulator):
    @classmethod
    def instructions(cls, tasks: Sequence[Task], trained: Sequence[str]) -> Sequence[str | None]:
        return trained_instructions([task.name for task in tasks], trained)

    def __init__(self, config: EnvConfig) -> None:
        import mujoco
        from gymnasium.envs.mujoco.mujoco_rendering import OffScreenViewer
        from metaworld import env_dict

        # Only after MuJoCo's import, so that a policy without cameras needs no OpenGL.
        if sys.platform == "linux":
            os.environ.setdefault("MUJOCO_GL", "egl")
        select_egl_device()
        mend_viewer(OffScreenViewer)
        self._classes = env_dict.ALL_V3_ENVIRONMENTS
        self._fast_render = options(config, fast_render=False)["fast_render"]
        self._size = config.observation_height or _SIZE, config.observation_width or _SIZE
        self._shown = 0 if config.obs_type == "pixels_task" else _RAW
        features = {
            IMAGE: camera(*self._size),
            STATE: Feature(FeatureType.STATE, (4,)),
            ENV_STATE: Feature(FeatureType.ENV, (self._shown + len(NAMES),)),
            ACTION: Feature(FeatureType.ACTION, (4,)),
        }
        groups = BY_DIFFICULTY | {"MT10": env_dict.MT10_V3, "MT50": env_dict.MT50_V3}
        tasks = _tasks(config, {name: list(members) for name, members in groups.items()})
        self.spec = SimulatorSpec(
            tasks,
            offered(features, config, _OBS_TYPES),
            fps=80,
            joints=_JOINTS,
            video_stride=4,
            version=mujoco.__version__,
        )
        self.env: Any = None
        self._name = ""
        self._frame: np.ndarray | None = None

    def reset(self, start: EpisodeStart) -> None:
        if (name := self.spec.tasks[start.task].name) != self._name:
            self.close()
            self.env, self._name = self._make(name), name
        # The first picture's markers depend on the episode before, so that is always the same one.
        self.env._freeze_rand_vec, self.env._last_rand_vec = True, self._first_goal
        self.env.reset()
        self.env._freeze_rand_vec = False
        self.env.seed(start.seed)  # its reset ignores a seed
        self._raw, _ = self.env.reset()
        self._frame = None

    def step(self, action: np.ndarray) -> Outcome:
        self._raw, reward, _, _, info = self.env.step(action)
        self._frame = None
        return Outcome(float(reward), bool(info["success"]), bool(info["success"]))

    def observe(self, keys: Collection[str]) -> Observation:
        # Over all fifty, so that a policy can be scored on any part of the tasks that it learnt.
        which = np.arange(len(NAMES)) == NAMES.index(self._name)
        vectors = {STATE: self._raw[:4], ENV_STATE: np.concatenate([self._raw[: self._shown], which])}
        return {key: self.film() if key == IMAGE else vectors[key].astype(np.float32) for key in keys}

    def film(self) -> np.ndarray:
        if self._frame is None:
            self._frame = self.env.render()[::-1, ::-1].copy()  # the camera hangs upside down
        return self._frame

    def expert_action(self) -> np.ndarray:
        from metaworld.policies import ENV_POLICY_MAP

        expert: Any = ENV_POLICY_MAP[self._name]
        with warnings.catch_warnings(action="ignore"):  # that its actions need clipping
            # A copy, since some experts write to what they are given.
            return np.clip(expert().get_action(self._raw.copy()), -1, 1)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()
        self.env, self._name = None, ""

    def _make(self, name: str) -> Any:
        height, width = self._size
        env = self._classes[name](render_mode="rgb_array", camera_name="corner2", height=height, width=width)
        # What a task of metaworld.MT1 would set, which takes a second to draw fifty goals, of which one is used.
        env._set_task_called, env._partially_observable = True, False
        del env.sawyer_observation_space
        env._freeze_rand_vec = False
        with seeded_globally(_LEROBOTS_SEED):
            env.reset()
        self._first_goal, env.seeded_rand_vec = env._last_rand_vec, True
        env.max_path_length = sys.maxsize  # the player ends the episode
        env.model.camera("corner2").pos = [0.75, 0.075, 0.7]  # where the public datasets have it
        if self._fast_render:
            env.model.light_castshadow[:] = 0
            env.model.mat_reflectance[:] = 0
            env.model.vis.quality.offsamples = 0
        return env


def _tasks(config: EnvConfig, groups: dict[str, list[str]]) -> list[Task]:
    """As in LeRobot, a single task is a group of its own."""
    tasks: dict[str, Task] = {}
    for group in listed("metaworld-push-v3" if config.task is None else config.task, "task"):
        names = groups.get(group) or groups.get(group.upper()) or [group.removeprefix("metaworld-")]
        if names[0] not in NAMES:
            (close,) = difflib.get_close_matches(names[0], NAMES, n=1, cutoff=0)
            raise UserError(
                f"Meta-World has no task {group}. Give --env.task a task, such as {close}, or one of: "
                f"{', '.join(groups)}."
            )
        for place in chosen_ids(config, group, len(names)):
            if (name := names[place]) in tasks:
                raise UserError(
                    f"--env.task has {name} in both {tasks[name].group} and {group}, so the same episodes would "
                    "count twice. Score each by itself."
                )
            tasks[name] = Task(name, _STEPS, own_instruction(name), group, place)
    return list(tasks.values())
