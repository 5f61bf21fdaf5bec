"""Push-T, from gym-pusht."""

from collections.abc import Collection
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.envs.gym_packages import SIZE_KWARGS, make_unwrapped, offered
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, Observation

IMAGE = "observation.image"
_TASK = "PushT-v0"
_OBS_TYPES = {
    "pixels_agent_pos": (IMAGE, STATE),
    "environment_state_agent_pos": (ENV_STATE, STATE),
    "pixels": (IMAGE,),
}


class PushT(Simulator):
    def __init__(self, config: EnvConfig) -> None:
        # It steps in the mode that costs least, and is switched to another for each observation.
        self.env = make_unwrapped(config, [_TASK], (384, 384), obs_type="state")
        features = {
            IMAGE: camera(self.env.observation_height, self.env.observation_width),
            STATE: Feature(FeatureType.STATE, (2,)),
            ENV_STATE: Feature(FeatureType.ENV, (16,)),
            ACTION: Feature(FeatureType.ACTION, (2,)),
        }
        self.spec = SimulatorSpec(
            [Task(_TASK, episode_length=300)],
            offered(features, config, _OBS_TYPES),
            fps=10,
            usual_prompt="Push the T-shaped block onto the T-shaped target.",
            size_kwargs=SIZE_KWARGS,
        )

    def reset(self, start: EpisodeStart) -> None:
        self.env.reset(seed=start.seed)
        self.env._last_action = None  # or the first frame would mark the last episode's action

    def step(self, action: np.ndarray) -> Outcome:
        _, reward, terminated, _, info = self.env.step(action)
        # gym-pusht sums the block's two parts in the order of a set, so a double's last bit varies.
        return Outcome(float(np.float32(reward)), bool(terminated), bool(info["is_success"]))

    def observe(self, keys: Collection[str]) -> Observation:
        vectors = self._observe_as("environment_state_agent_pos")
        observation = {STATE: vectors["agent_pos"], ENV_STATE: vectors["environment_state"]}
        if IMAGE in keys:
            observation[IMAGE] = self._observe_as("pixels")
        return {key: observation[key] for key in keys}

    def film(self) -> np.ndarray:
        return self.env.render()

    def _observe_as(self, obs_type: str) -> Any:
        self.env.obs_type = obs_type
        observation = self.env.get_obs()
        self.env.obs_type = "state"
        return observation
