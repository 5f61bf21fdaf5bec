"""ALOHA's insertion and cube transfer, from gym-aloha."""

import os
import sys
from collections.abc import Collection

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.envs.gym_packages import SIZE_KWARGS, make_unwrapped, offered
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.envs.opengl import select_egl_device
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Feature, FeatureType, Observation

TOP = "observation.images.top"
_TASKS = {
    "AlohaInsertion-v0": "Insert the peg into the socket.",
    "AlohaTransferCube-v0": "Pick up the cube with the right arm and transfer it to the left arm.",
}
_OBS_TYPES = {"pixels_agent_pos": (TOP, STATE), "pixels": (TOP,)}


class Aloha(Simulator):
    def __init__(self, config: EnvConfig) -> None:
        if sys.platform == "linux":
            os.environ.setdefault("MUJOCO_GL", "egl")
        select_egl_device()
        try:
            self.env = make_unwrapped(config, list(_TASKS), (480, 640), obs_type="pixels_agent_pos")
            self._physics = self.env._env.physics
            self._physics.contexts  # noqa: B018 (opens OpenGL now, and not at the first evaluation)
        except ModuleNotFoundError:
            raise
        except (ImportError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"MuJoCo can't render with MUJOCO_GL={os.environ.get('MUJOCO_GL')}: {error}\n"
                "Install EGL (on Debian, libegl1 and libgl1), or set MUJOCO_GL or MUJOCO_EGL_DEVICE_ID."
            ) from error
        # gym-aloha's own observation renders three cameras at every step.
        self._task = self.env._env.task
        self._task.get_observation = lambda physics: {"qpos": None, "images": {"top": np.empty(0)}}
        self._frames: dict[tuple[int, int], np.ndarray] = {}
        features = {
            TOP: camera(self.env.observation_height, self.env.observation_width),
            STATE: Feature(FeatureType.STATE, (14,)),
            ACTION: Feature(FeatureType.ACTION, (14,)),
        }
        task = Task(config.task or next(iter(_TASKS)), episode_length=400)
        features = offered(features, config, _OBS_TYPES)
        self.spec = SimulatorSpec(
            [task], features, fps=50, usual_prompt=_TASKS[task.name], size_kwargs=SIZE_KWARGS
        )

    def reset(self, start: EpisodeStart) -> None:
        self._frames.clear()
        self.env.reset(seed=start.seed)

    def step(self, action: np.ndarray) -> Outcome:
        from dm_control.rl.control import PhysicsError

        self._frames.clear()
        try:
            _, reward, terminated, _, info = self.env.step(action)
        except PhysicsError:
            # Wild actions have made the simulation diverge, which fails the episode and not the run.
            return Outcome(0.0, True, False)
        return Outcome(float(reward), bool(terminated), bool(info["is_success"]))

    def observe(self, keys: Collection[str]) -> Observation:
        observation = {STATE: self._task.get_qpos(self._physics)}
        if TOP in keys:
            observation[TOP] = self._render(self.env.observation_height, self.env.observation_width)
        return {key: observation[key] for key in keys}

    def film(self) -> np.ndarray:
        return self._render(self.env.visualization_height, self.env.visualization_width)

    def close(self) -> None:
        self._physics.free()

    def _render(self, height: int, width: int) -> np.ndarray:
        """The top camera, rendered once for the policy and the video."""
        if (height, width) not in self._frames:
            self._frames[height, width] = self._physics.render(height, width, camera_id="top").copy()
        return self._frames[height, width]
