"""Whatever a job does, its caller goes on, learns why, and is left with no process."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
import torch

from paceline.distributed.world import World
from paceline.errors import Interrupted
from paceline.launch.placement import Placement
from paceline.training.speedups import isolation
from paceline.training.speedups.isolation import run_isolated
from tests.training.speedups import jobs
from tests.training.support import ROOT, wait_until

WORLD = World(Placement(), torch.device("cpu"))


def are_gone(record):
    for pid in map(int, record.read_text().split()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_a_job_runs_in_another_process_that_linux_would_kill_first():
    assert run_isolated(WORLD, os.getpid, 60).value not in (None, os.getpid())
    if sys.platform == "linux":
        assert run_isolated(WORLD, jobs.oom_score, 60).value == 1000 > jobs.oom_score()


@pytest.mark.parametrize(
    ("job", "status", "detail"),
    [
        (jobs.crash, "crashed", "Segmentation fault: last words"),
        (jobs.leave, "crashed", "exit code 0"),
        (jobs.get_killed, "out of memory", "the system killed it"),
        (partial(print, threading.Lock()), "failed", "can't be copied"),
    ],
)
def test_a_failure_is_named(job, status, detail):
    outcome = run_isolated(WORLD, job, 60)
    assert (outcome.status, outcome.value) == (status, None)
    assert detail in outcome.detail


def test_data_that_wouldnt_fit_twice_isnt_copied(monkeypatch):
    monkeypatch.setattr(isolation, "usable_memory", lambda: 4_000_000)
    assert run_isolated(WORLD, partial(len, bytes(500_000)), 60).value == 500_000
    assert "take over 0.001 GB" in run_isolated(WORLD, partial(len, bytes(2_000_000)), 60).detail


def test_a_hang_is_ended_with_all_that_it_started(tmp_path):
    record = tmp_path / "pids"
    for limit_s in (1, 5, 30):  # on a busy machine the job may not have begun
        assert run_isolated(WORLD, partial(jobs.hang, record), limit_s).status == "timed out"
        if record.exists():
            break
    wait_until(partial(are_gone, record))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_request_to_stop_is_no_verdict_on_the_job(tmp_path, number):
    with pytest.raises(Interrupted, match=number.name) as raised:
        run_isolated(WORLD, partial(jobs.hang, tmp_path / "pids", number), 300)
    assert raised.value.exit_code == 128 + number
    wait_until(partial(are_gone, tmp_path / "pids"))


@pytest.mark.slow
def test_a_killed_caller_leaves_no_orphan(tmp_path):
    record = tmp_path / "pids"
    program = (
        "import sys; from tests.training.speedups.test_isolation import *; "
        "run_isolated(WORLD, partial(jobs.hang, sys.argv[1]), 600)"
    )
    with subprocess.Popen([sys.executable, "-c", program, record], cwd=ROOT) as caller:
        try:
            wait_until(record.exists, 300)
            assert not are_gone(record)
        finally:
            caller.kill()
    wait_until(partial(are_gone, record))
