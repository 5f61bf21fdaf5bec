"""One of LIBERO's scenes, built once. It plays as a new one would, bit for bit, with less work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from libero.libero.envs.env_wrapper import ControlEnv
from robosuite.utils.errors import RandomizationError
from robosuite.utils.observables import Observable, sensor
from robosuite.utils.transform_utils import quat2axisangle

from paceline.envs.suites.common import seeded_globally
from paceline.envs.suites.libero_servo import Servo

_IDLE, _SETTLING_STEPS = (0, 0, 0, 0, 0, 0, -1), 10
_PROPRIOCEPTION = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
# Each build of a scene adds its drawers' and knobs' samplers once more, and their draws move the furniture.
# LeRobot has built it three times when its first episode starts.
_BUILDS = 3


class Scene:
    def __init__(
        self, problem: Path, cameras: Sequence[str], size: tuple[int, int], fps: int, *, single_pass: bool
    ) -> None:
        """`single_pass` needs a MuJoCo whose mj_forward changes nothing when it is repeated."""
        with seeded_globally(0):
            self._outer = ControlEnv(
                str(problem),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                control_freq=fps,
                hard_reset=False,
                ignore_done=True,
            )
        self._env = env = self._outer.env
        self._model, self._data = env.sim.model._model, env.sim.data._data
        self._samplers = list(env.object_property_initializers)
        self._site_colours = self._model.site_rgba.copy()
        self._single_pass, self._is_computed = single_pass, False
        self._cameras = _Cameras(self._model, self._data, cameras, size)
        self.render = self._cameras.render
        # robosuite samples its sensors a little before a step ends, so the cameras' scenes are taken then too.
        snap = sensor("shutter")(lambda _: self._cameras.snap())
        shutter = Observable("shutter", snap, sampling_rate=fps)
        env._observables = {name: env._observables[name] for name in _PROPRIOCEPTION} | {"shutter": shutter}

    def reset(self, seed: int, state: np.ndarray | None, *, relative: bool) -> None:
        """The seed places the furniture, and the objects too if there is no `state`."""
        env, sim = self._env, self._env.sim
        for owner, name in ((sim, "forward"), (sim, "step"), (env, "_pre_action")):
            vars(owner).pop(name, None)
        env.object_property_initializers = self._samplers * _BUILDS
        with seeded_globally(seed):
            while not self._place():
                env.object_property_initializers += self._samplers
        if state is not None:
            self._outer.set_init_state(state)
        if self._single_pass:
            sim.forward, sim.step, self._is_computed = self._compute, self._integrate, False
            env._pre_action = Servo(env.robots[0], self._model, self._data)
        for _ in range(_SETTLING_STEPS):
            self.step(np.array(_IDLE))
        env.robots[0].controller.use_delta = relative

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        self._sensed, reward, success, _ = self._env.step(action)
        return float(reward), bool(success)

    def state(self) -> np.ndarray:
        position, rotation, fingers = (self._sensed[name] for name in _PROPRIOCEPTION)
        return np.concatenate([position, quat2axisangle(rotation.copy()), fingers], dtype=np.float32)

    def close(self) -> None:
        self._cameras.close()
        self._outer.close()

    def _place(self) -> bool:
        """Undo what the last episode left behind, and draw the places. False if the objects didn't fit."""
        self._model.site_rgba[:] = self._site_colours
        for fixture in self._env.fixtures:
            body, written = self._model.body(fixture.root_body), fixture.get_obj()
            body.pos = np.array(written.get("pos", "0 0 0").split(), float)
            body.quat = np.array(written.get("quat", "1 0 0 0").split(), float)
        gripper = self._env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        try:
            self._env.reset()
        except RandomizationError:
            return False
        return True

    def _compute(self) -> None:
        """robosuite solves the whole dynamics three times a substep. Its controller needs only the first half."""
        if not self._is_computed:
            mujoco.mj_step1(self._model, self._data)
            self._is_computed = True

    def _integrate(self) -> None:
        mujoco.mj_step2(self._model, self._data)
        self._is_computed = False


class _Cameras:
    """Noting what a camera sees takes microseconds. It is drawn only if someone asks."""

    def __init__(self, model: Any, data: Any, names: Sequence[str], size: tuple[int, int]) -> None:
        self._model, self._data, self._size = model, data, size
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # the shapes for collisions
        self._views = {}
        for name in names:
            view = mujoco.MjvCamera()
            view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
            self._views[name] = view, mujoco.MjvScene(model, maxgeom=1000)
        self._frames: dict[str, np.ndarray] = {}
        self._opengl: Any = None

    def snap(self) -> float:
        self._frames.clear()
        for view, scene in self._views.values():
            mujoco.mjv_updateScene(
                self._model, self._data, self._options, None, view, mujoco.mjtCatBit.mjCAT_ALL, scene
            )
        return 0.0

    def render(self, name: str) -> np.ndarray:
        if name not in self._frames:
            height, width = self._size
            viewport, pixels = mujoco.MjrRect(0, 0, width, height), np.empty((height, width, 3), np.uint8)
            self._make_current()
            mujoco.mjr_render(viewport, self._views[name][1], self._context)
            mujoco.mjr_readPixels(pixels, None, viewport, self._context)
            self._frames[name] = pixels[::-1, ::-1].copy()  # as in the public datasets
        return self._frames[name]

    def close(self) -> None:
        if self._opengl is not None:
            self._opengl.make_current()  # or another scene's buffers would be freed
            self._context.free()
            self._opengl.free()

    def _make_current(self) -> None:
        if self._opengl is not None:
            self._opengl.make_current()
            return
        (height, width), buffer = self._size, self._model.vis.global_
        buffer.offheight, buffer.offwidth = max(height, buffer.offheight), max(width, buffer.offwidth)
        opengl = mujoco.GLContext(width, height)
        opengl.make_current()
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_150)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._opengl = opengl
