"""Simulators that share a process, with real rendering; and the GPU that they choose, with a made-up driver."""

import ctypes
import gc
import os
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_ssize_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from paceline.config.evaluation import EnvConfig
from paceline.envs import opengl
from paceline.envs.interface import EpisodeStart
from paceline.envs.registry import open_simulator


def compare_shared_with_alone(kind, task):
    config = EnvConfig(kind, task=task, kwargs={"visualization_height": 96} if kind == "aloha" else {})
    alone = []
    for seed in range(2):
        simulator = open_simulator(config)
        simulator.reset(EpisodeStart(seed))
        alone.append(simulator.film())
        simulator.close()
    assert not np.array_equal(*alone)

    first, second = open_simulator(config), open_simulator(config)
    first.reset(EpisodeStart(0))
    second.reset(EpisodeStart(1))
    np.testing.assert_array_equal([first.film(), second.film()], alone)
    first.close()
    np.testing.assert_array_equal(second.film(), alone[1])
    del first, simulator
    gc.collect()
    second.reset(EpisodeStart(1))
    np.testing.assert_array_equal(second.film(), alone[1])
    second.close()


@pytest.mark.parametrize(
    "simulator",
    [
        ("gym", "tests.envs.painted_envs:Painted-v0"),
        ("gym", "tests.envs.painted_envs:PaintedByHand-v0"),
        pytest.param(("gym", "Reacher-v5"), marks=pytest.mark.slow),
        pytest.param(("aloha", "AlohaInsertion-v0"), marks=pytest.mark.slow),
    ],
    ids=lambda simulator: simulator[1].rpartition(":")[2],
)
def test_a_simulator_renders_as_it_would_alone(simulator):
    # In a process of its own, since torch's triton crashes if it loads after MuJoCo has rendered.
    program = f"from tests.envs.test_rendering import compare_shared_with_alone as run; run{simulator}"
    env, root = os.environ | {"MUJOCO_GL": "egl"}, Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", program], env=env, cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("MUJOCO_EGL_DEVICE_ID", None)
        yield os.environ


def driver(devices, gives_uuids):
    """A libEGL of C functions, whose `devices` are each a UUID's repeated byte and a CUDA index, or None."""

    @CFUNCTYPE(c_uint, c_int, POINTER(c_void_p), POINTER(c_int))
    def listed(room, handles, count):
        count[0] = len(devices)
        for number in range(len(devices)):
            handles[number] = 2**40 + number
        return 1

    @CFUNCTYPE(c_uint, c_void_p, c_int, c_int, c_void_p, c_void_p)
    def binary(handle, name, room, target, size):
        return name == 0x335C and bool(ctypes.memset(target, devices[handle - 2**40][0], room))

    @CFUNCTYPE(c_uint, c_void_p, c_int, POINTER(c_ssize_t))
    def attribute(handle, name, target):
        index = devices[handle - 2**40][1]
        target[0] = index or 0
        return name == 0x323A and index is not None

    functions = {b"eglQueryDevicesEXT": listed, b"eglQueryDeviceAttribEXT": attribute}
    functions |= {b"eglQueryDeviceBinaryEXT": binary} if gives_uuids else {}
    return SimpleNamespace(eglGetProcAddress=lambda name: ctypes.cast(functions.get(name), c_void_p).value)


@pytest.mark.parametrize(
    ("devices", "gives_uuids", "expected"),
    [
        ([(0xAA, 0), (0xBB, None), (0xCC, None)], True, "2"),
        ([(0xAA, None), (0xCC, 0), (0xBB, 1)], False, "1"),
        ([(0xAA, None), (0xBB, 1)], True, None),
    ],
)
def test_egl_is_asked_for_its_number_of_our_gpu(environment, monkeypatch, devices, gives_uuids, expected):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver(devices, gives_uuids))
    opengl.render_on("cccccccc-cccc-cccc-cccc-cccccccccccc", 0)
    opengl.select_egl_device()
    assert environment.get("MUJOCO_EGL_DEVICE_ID") == expected
    environment["MUJOCO_EGL_DEVICE_ID"] = "7"
    opengl.select_egl_device()
    assert environment["MUJOCO_EGL_DEVICE_ID"] == "7"


@pytest.mark.slow
def test_a_gpu_that_egl_lacks_leaves_rendering_to_the_devices_that_it_has(environment):
    opengl.render_on("cccccccc-cccc-cccc-cccc-cccccccccccc", 99)
    test_a_simulator_renders_as_it_would_alone(("gym", "tests.envs.painted_envs:Painted-v0"))
