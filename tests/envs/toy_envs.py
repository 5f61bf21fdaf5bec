"""Gymnasium environments for the tests. Importing this module registers them."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """A point that the action moves. `note` is a file in which it describes its process."""

    observation_space = spaces.Dict(
        {
            "agent_pos": spaces.Box(-np.inf, np.inf, (2,)),
            "pixels": spaces.Dict({"wrist": spaces.Box(0, 255, (8, 12, 3), np.uint8)}),
            "goal": spaces.Dict({"pose": spaces.Box(-1, 1, (2, 3))}),
        }
    )
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, on_step=None, note=None):
        self.on_step, self.note = on_step, note

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        if self.note:
            Path(self.note).write_text(f"{os.getpid()} {'torch' in sys.modules}")
        return self._observe(), {}

    def step(self, action):
        if self.on_step == "raise":
            raise ValueError("the arm fell off")
        if self.on_step == "die":
            os._exit(7)
        if self.on_step == "signal and hang" and Path(self.note).with_suffix(".armed").exists():
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(600)
        if self.on_step == "hang":
            Path(self.note).with_suffix(".hanging").touch()
            time.sleep(600)
        self.position += action  # in place, as many environments do
        return self._observe(), -np.abs(self.position).sum(), False, False, {"success": self.position[0] > 3}

    def _observe(self):
        image = np.zeros((8, 12, 3), np.uint8)
        return {"agent_pos": self.position, "pixels": {"wrist": image}, "goal": {"pose": np.ones((2, 3))}}


class BlindDrift(Drift):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def step(self, action):
        return *super().step(action)[:4], {}

    def render(self):
        raise OSError("no display")


gymnasium.register("BlindDrift-v0", BlindDrift, max_episode_steps=5)
gymnasium.register("Drift-v0", Drift, max_episode_steps=5)
gymnasium.register("EndlessDrift-v0", Drift)
