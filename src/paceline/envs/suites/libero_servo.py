"""Drives LIBERO's arm towards its goal between two actions, by operational-space control (Khatib, 1987).

robosuite spends a third of a step on looking up the same names and limits in each substep. This looks them up
once, and leaves the goal and the matrices to robosuite. The torques are its own, bit for bit, so sums keep their order.
"""

from typing import Any

import mujoco
import numpy as np
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error


class Servo:
    def __init__(self, robot: Any, model: Any, data: Any) -> None:
        """For one episode, since a reset gives the robot a new controller."""
        self._robot, self._controller, self._model, self._data = robot, robot.controller, model, data
        self._hand = model.site(robot.controller.eef_name).id
        self._angles, self._joints = (
            np.array(robot.controller.qpos_index),
            np.array(robot.controller.qvel_index),
        )
        self._motors, self._limits = np.array(robot._ref_joint_actuator_indexes), robot.torque_limits
        self._fingers = np.array(robot._ref_joint_gripper_actuator_indexes)
        closed, opened = model.actuator_ctrlrange[self._fingers].T
        self._half_open, self._travel = (opened + closed) / 2, (opened - closed) / 2
        self._jacobians, self._inertia = np.empty((2, 3, model.nv)), np.empty((model.nv, model.nv))

    def __call__(self, action: np.ndarray, is_new: bool) -> None:
        """Sets the motors for one substep, whose positions and velocities have been computed."""
        if is_new:
            self._robot.control(action, policy_step=True)
            return
        low, high = self._limits
        self._data.ctrl[self._motors] = np.minimum(np.maximum(self._torques(), low), high)
        grip = self._robot.gripper.format_action(action[-1:])
        self._data.ctrl[self._fingers] = self._half_open + self._travel * grip

    def _torques(self) -> np.ndarray:
        data, goal, joints = self._data, self._controller, self._joints
        moving, turning = self._jacobians
        mujoco.mj_jacSite(self._model, data, moving, turning, self._hand)
        mujoco.mj_fullM(self._model, self._inertia, data.qM)
        misses = (
            goal.goal_pos - data.site_xpos[self._hand],
            orientation_error(np.array(goal.goal_ori), data.site_xmat[self._hand].reshape(3, 3)),
        )
        speeds = moving.dot(data.qvel), turning.dot(data.qvel)
        pull = goal.kp * np.concatenate(misses) - goal.kd * np.concatenate(speeds)

        # The layout that this indexing gives decides how the products round.
        inertia, halves = self._inertia[joints][:, joints], (moving[:, joints], turning[:, joints])
        jacobian = np.concatenate(halves)
        _, mass, moment, null_space = opspace_matrices(inertia, jacobian, *halves)
        wrench = np.concatenate([mass.dot(pull[:3]), moment.dot(pull[3:])])
        posture = nullspace_torques(
            inertia, null_space, goal.initial_joint, data.qpos[self._angles], data.qvel[joints]
        )
        return jacobian.T.dot(wrench) + data.qfrc_bias[joints] + posture
