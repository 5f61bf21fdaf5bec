"""MuJoCo environments that paint their floor by the seed, as domain randomization does."""

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

SIZE = 32
SCENE = """
<mujoco>
  <asset>
    <texture name="paint" type="2d" builtin="flat" width="8" height="8"/>
    <material name="paint" texture="paint"/>
  </asset>
  <worldbody><light pos="0 0 2"/><geom type="plane" size="2 2 1" material="paint"/></worldbody>
</mujoco>
"""


class Painted(gymnasium.Env):
    """Draws with Gymnasium's viewer, which it opens at once."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.model = mujoco.MjModel.from_xml_string(SCENE)
        self.data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, self.data)
        self.buffers = self.open()
        self.itself = self  # so that the garbage collector, and not `close`, frees it

    def open(self):
        self.renderer = MujocoRenderer(self.model, self.data, width=SIZE, height=SIZE)
        self.render()
        return self.renderer.viewer.con

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.model.tex_data[:] = self.np_random.integers(256, size=self.model.tex_data.shape)
        mujoco.mjr_uploadTexture(self.model, self.buffers, 0)
        return self.render(), {}

    def step(self, action):
        return self.render(), 0.0, False, False, {}

    def render(self):
        return self.renderer.render("rgb_array")

    def close(self):
        self.renderer.close()


class PaintedByHand(Painted):
    """Draws with MuJoCo's own calls, in a context that it makes current once."""

    def open(self):
        self.context = mujoco.GLContext(SIZE, SIZE)
        self.context.make_current()
        return mujoco.MjrContext(self.model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def render(self):
        scene, frame = mujoco.MjvScene(self.model, 10), np.empty((SIZE, SIZE, 3), np.uint8)
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, mujoco.MjvCamera(), 7, scene)
        mujoco.mjr_render(view := mujoco.MjrRect(0, 0, SIZE, SIZE), scene, self.buffers)
        mujoco.mjr_readPixels(frame, None, view, self.buffers)
        return frame

    def close(self):
        self.buffers.free()
        self.context.free()


gymnasium.register("Painted-v0", Painted, max_episode_steps=5)
gymnasium.register("PaintedByHand-v0", PaintedByHand, max_episode_steps=5)
