"""Simulators' processes: they have no torch, leave signals to the rank, and don't outlive it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart
from paceline.envs.player import Episode
from paceline.envs.pool import Call, LocalPool, ProcessPool
from paceline.errors import PacelineError, UserError
from paceline.features import STATE

START = Call(0, "start", (Episode(EpisodeStart(0)), [STATE], 1))
ADVANCE = Call(0, "advance", (np.zeros((1, 2)),))


def drift(**kwargs):
    return EnvConfig("gym", task="tests.envs.toy_envs:Drift-v0", kwargs=kwargs)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_process_has_no_torch_and_ignores_stop_signals_from_its_first_moment(tmp_path):
    before = set(psutil.Process().children())
    pool = ProcessPool(drift(note=str(tmp_path / "note")), 1)
    (child,) = set(psutil.Process().children()) - before
    for call in (START, ADVANCE):
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            os.kill(child.pid, number)
        pool.run([call])
    assert (tmp_path / "note").read_text() == f"{child.pid} False"
    pool.close()
    assert not child.is_running()


def hang(note):
    ProcessPool(drift(note=note, on_step="hang"), 1).run([START, ADVANCE])


def test_a_busy_process_ends_when_its_parent_is_killed(tmp_path):
    code = "import sys; from tests.envs.test_processes import hang; hang(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "note"]) as parent:
        try:
            wait_until((tmp_path / "note.hanging").exists)
            (child,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.mark.parametrize(
    ("kwargs", "kind", "message"),
    [
        ({"on_step": "raise"}, PacelineError, "ValueError: the arm fell off"),
        ({"on_step": "die"}, PacelineError, "ended with exit code 7"),
        ({"colour": 1}, UserError, "--env.kwargs"),
    ],
)
def test_a_failure_in_a_process_is_reported_by_its_cause(kwargs, kind, message):
    pool = ProcessPool(drift(**kwargs), 1)
    with pytest.raises(kind, match=message):
        pool.run([START, ADVANCE])
    pool.close()


def test_the_error_of_writing_to_a_dead_process_holds_no_buffer():
    """Python 3.12.1 crashes when it collects a BytesIO's buffer in a cycle, as errors often are."""
    pool = ProcessPool(drift(on_step="die"), 1)
    for _ in range(2):
        with pytest.raises(PacelineError, match="ended with exit code 7") as caught:
            pool.run([START, ADVANCE])
    pool.close()
    cause = caught.value.__cause__
    assert isinstance(cause, BrokenPipeError)
    held = [value for frame, _ in traceback.walk_tb(cause.__traceback__) for value in frame.f_locals.values()]
    assert {type(view.obj) for view in held if isinstance(view, memoryview)} <= {bytes}


def test_a_hung_simulator_is_named_and_ended(tmp_path, monkeypatch):
    before = set(psutil.Process().children())
    pool = ProcessPool(drift(note=str(tmp_path / "note"), on_step="hang"), 1)
    pool.run([START])
    monkeypatch.setattr("paceline.envs.pool._PATIENCE_S", 0.4)
    with pytest.raises(PacelineError, match="Drift-v0 has hung"):
        pool.run([ADVANCE])
    pool.close()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("open_pool", [LocalPool, partial(ProcessPool, processes=1)], ids=["here", "apart"])
def test_the_working_directory_offers_a_simulator_but_hides_no_library(tmp_path, monkeypatch, open_pool):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'tests.envs.toy_envs:Drift', max_episode_steps=5)"
    )
    (tmp_path / "gymnasium.py").write_text("raise SystemExit('a script of the user')")
    # As under the `paceline` script, which doesn't look in the working directory.
    monkeypatch.setattr(sys, "path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(open_pool(EnvConfig("gym", task="my_envs:Mine-v0"))) as pool:
        assert pool.run([Call(0, "describe")])[0].tasks[0].episode_length == 5
