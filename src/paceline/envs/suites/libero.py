"""LIBERO: five suites of tasks for a Panda arm, each task with an instruction and fixed start states."""

import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.envs.gym_packages import offered
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.envs.opengl import select_egl_device
from paceline.envs.suites import libero_files as files
from paceline.envs.suites.common import chosen_ids, listed
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Feature, FeatureType, Observation

_STEPS = {"libero_spatial": 280, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
_CAMERAS = {"agentview_image": "image", "robot0_eye_in_hand_image": "image2"}
_SIZE, _FPS = 360, 20
_SINGLE_PASS_SINCE = (3, 3, 7)


class Libero(Simulator):
    @classmethod
    def prepare(cls, config: EnvConfig) -> None:
        # What can be refused is, before a download.
        _tasks(config)
        _cameras(config)
        files.mujoco_release()
        os.environ[files.ASSETS] = str(files.find_assets())  # for the workers

    def __init__(self, config: EnvConfig) -> None:
        self._config, self._cameras, tasks = config, _cameras(config), _tasks(config)
        self._release = files.mujoco_release()
        assets = files.find_assets()
        files.import_libero()
        vars(sys.modules["libero.libero"])["_assets_path_cache"] = str(assets)
        select_egl_device()
        self._size = config.observation_height or _SIZE, config.observation_width or _SIZE
        features = dict.fromkeys(self._cameras, camera(*self._size))
        features |= {STATE: Feature(FeatureType.STATE, (8,)), ACTION: Feature(FeatureType.ACTION, (7,))}
        obs_types = {"pixels_agent_pos": (*self._cameras, STATE), "pixels": (*self._cameras,)}
        self._fps = config.fps or _FPS
        self.spec = SimulatorSpec(
            tasks, offered(features, config, obs_types), fps=self._fps, version=str(self._release)
        )
        self._scene: Any = None
        self._task: Task | None = None

    def reset(self, start: EpisodeStart) -> None:
        from paceline.envs.suites.libero_scene import Scene

        config, task = self._config, self.spec.tasks[start.task]
        assert task.group is not None
        if task != self._task or config.hard_reset:
            self.close()
            problem, cameras = files.problem_file(task.group, task.name), [*self._cameras.values()]
            single_pass = self._release >= _SINGLE_PASS_SINCE
            self._scene = Scene(problem, cameras, self._size, self._fps, single_pass=single_pass)
            self._task = task
        # The episodes that choose a checkpoint must not be those that are reported.
        is_fixed = not start.in_training if config.init_states is None else config.init_states
        state = files.start_states(task.group, task.name)[start.number] if is_fixed else None
        self._scene.reset(start.seed, state, relative=config.control_mode != "absolute")

    def step(self, action: np.ndarray) -> Outcome:
        reward, success = self._scene.step(action)
        return Outcome(reward, success, success)

    def observe(self, keys: Collection[str]) -> Observation:
        scene = self._scene
        return {key: scene.state() if key == STATE else scene.render(self._cameras[key]) for key in keys}

    def film(self) -> np.ndarray:
        return self._scene.render(next(iter(self._cameras.values())))

    def close(self) -> None:
        if self._scene is not None:
            self._scene.close()
        self._scene = self._task = None


def _tasks(config: EnvConfig) -> list[Task]:
    names, tasks = files.task_names(), []
    for suite in listed("libero_10" if config.task is None else config.task, "task"):
        if suite not in _STEPS:
            raise UserError(
                f"LIBERO has no suite {suite}. Give --env.task some of {', '.join(_STEPS)}, "
                "and choose their tasks with --env.task_ids."
            )
        for place in chosen_ids(config, suite, len(names[suite])):
            name = names[suite][place]
            fixed = None if config.init_states is False else len(files.start_states(suite, name))
            tasks.append(Task(name, _STEPS[suite], files.instruction(name), suite, place, fixed))
    return tasks


def _cameras(config: EnvConfig) -> dict[str, str]:
    """The key of each observation -> MuJoCo's camera."""
    names = [*_CAMERAS] if config.camera_name is None else listed(config.camera_name, "camera_name")
    if unknown := [name for name in (*names, *(config.camera_name_mapping or ())) if name not in _CAMERAS]:
        raise UserError(f"LIBERO has no camera {unknown[0]}. Use {' or '.join(_CAMERAS)}.")
    mapping = _CAMERAS | (config.camera_name_mapping or {})
    cameras = {f"observation.images.{mapping[name]}": name.removesuffix("_image") for name in names}
    if len(cameras) < len(names):
        raise UserError("--env.camera_name_mapping gives two cameras one name. Give each its own.")
    return cameras
