"""Real commands, real launchers and real signals."""

import json
import os
import signal
import sys
from unittest import mock

import pytest
import torch

from paceline.distributed.world import join_world
from paceline.errors import UserError
from paceline.launch.supervisor import run_on_ranks
from tests.data.synthetic import make_dataset
from tests.eval.support import DRIFT, DRIFT_NAMES
from tests.training.support import (
    Command,
    assert_identical,
    complete,
    flags,
    metrics,
    run,
    run_all,
    saved_steps,
    series,
    torchrun,
    wait_until,
)

ENDLESS = ["--steps=1000000", "--policy.dropout=0.1"]
TORCHRUN = torchrun(
    "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
)


def training(command, folder, steps=3):
    command.until(lambda: len(metrics(folder)) >= steps)


@pytest.mark.parametrize(
    ("number", "nproc", "target"),
    [(signal.SIGINT, 1, "command"), (signal.SIGTERM, 2, "command"), (signal.SIGUSR1, 2, "rank 1")],
)
def test_a_signal_saves_and_leaves(vectors, tmp_path, number, nproc, target):
    folder = tmp_path / "run"
    with Command(
        flags(vectors, folder, *ENDLESS, f"--nproc={nproc}", "--max_restarts=" + str(nproc - 1))
    ) as command:
        training(command, folder)
        (command.process if target == "command" else command.rank(1)).send_signal(number)
        assert command.finish() == 128 + number
        assert not command.descendants()
    step = series(folder, "step")[-1]
    assert saved_steps(folder) == [step]
    assert command.output.count(f"Stopped by {number.name} after step {step}.") == 1
    assert command.output.count("step 1/") == 1
    assert "Traceback" not in command.output
    if nproc == 1:
        rest = [*ENDLESS, f"--steps={step + 2}"]
        assert_identical(
            run(flags(vectors, folder, *rest)), run(flags(vectors, tmp_path / "reference", *rest))
        )


@pytest.mark.slow
def test_a_run_under_nohup_outlives_its_terminal(vectors, tmp_path):
    folder = tmp_path / "run"
    with Command(
        flags(vectors, folder, *ENDLESS, "--nproc=2"), launcher=("nohup", sys.executable)
    ) as command:
        training(command, folder)
        for process in (command.process, *command.descendants()):
            process.send_signal(signal.SIGHUP)
        training(command, folder, len(metrics(folder)) + 10)
        command.process.terminate()
        assert command.finish() == 128 + signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize(("number", "target"), [(signal.SIGTERM, "the idle rank"), (signal.SIGHUP, "all")])
def test_a_signal_doesnt_wait_for_a_simulator(tmp_path, number, target):
    """Rank 0 has the only episode, which never ends. A terminal that closes signals every process."""
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True, state_dim=2, env_dim=6, action_dim=2)
    kwargs = {"on_step": "hang", "note": str(tmp_path / "note")}
    scoring = ["--env.type=gym", f"--env.task={DRIFT.task}", f"--env.kwargs={json.dumps(kwargs)}"]
    scoring += [f"--rename_map={json.dumps(DRIFT_NAMES)}", "--eval.n_episodes=1", "--env_eval_freq=2"]
    with Command(flags(data, tmp_path / "run", "--nproc=2", *scoring)) as command:
        command.until((tmp_path / "note.hanging").exists)
        ranks = command.process.children()
        idle = [rank for rank in ranks if rank.environ()["RANK"] == "1"]
        for process in command.descendants() if target == "all" else idle:
            process.send_signal(number)
        assert command.finish(timeout=60) == 128 + number, command.output
        assert not command.descendants()
    assert saved_steps(tmp_path / "run") == [2]


def _count_cores():
    os.environ.pop("OMP_NUM_THREADS", None)
    first = 3 * int(os.environ["RANK"])
    for cores in (range(6), range(first, first + 3)):
        with mock.patch.object(os, "sched_getaffinity", return_value=set(cores)), join_world("cpu") as world:
            assert torch.get_num_threads() == world.cores == 3


@pytest.mark.slow
def test_ranks_split_the_cores_that_they_share_and_keep_those_that_srun_binds_them_to():
    run_on_ranks(_count_cores, 2)


@pytest.mark.parametrize("launcher", ["nproc", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_nothing_outlives_a_killed_launcher(vectors, tmp_path, launcher):
    folder = tmp_path / "run"
    extra, options = ([], {"launcher": TORCHRUN}) if launcher == "torchrun" else (["--nproc=2"], {})
    with Command(flags(vectors, folder, *ENDLESS, *extra), **options) as command:
        training(command, folder)
        with pytest.raises(UserError, match="Another run is training"):
            run(flags(vectors, folder))
        assert len(command.descendants()) == 2
        command.process.kill()
        wait_until(lambda: not command.descendants(), timeout=10)
    assert series(run(flags(vectors, folder)), "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
def test_failed_ranks_are_restarted(vectors, tmp_path, launcher):
    folder, common = tmp_path / "run", ["--steps=80", "--save_freq=5", "--policy.dropout=0.1"]
    extra, options = (["--nproc=2", "--max_restarts=1"], {})
    if launcher == "torchrun":
        extra, options = [], {"launcher": (*TORCHRUN, "--max-restarts=1")}
    with Command(flags(vectors, folder, *common, *extra), **options) as command:
        command.until(lambda: saved_steps(folder))
        command.rank(1).kill()
        assert command.finish() == 0, command.output
    assert "Resuming from step" in command.output
    run_all(2, [(flags(vectors, tmp_path / "reference", *common),)])
    assert_identical(folder, tmp_path / "reference")


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_frozen_rank_is_named(vectors, tmp_path, rank):
    folder = tmp_path / "run"
    with Command(flags(vectors, folder, *ENDLESS, "--nproc=2", "--parallelism.timeout_s=4")) as command:
        training(command, folder)
        command.rank(rank).suspend()
        assert command.finish(timeout=60) == 1
        assert not command.descendants()
    assert command.output.count("stopped answering for 4 s") == 1
    assert f"Timeout: rank {rank} (on " in command.output


def test_a_slow_cache_never_trips_the_timeout_but_a_stuck_rank_does(vectors, tmp_path):
    arguments = flags(vectors, tmp_path / "run", "--parallelism.timeout_s=4")
    options = {
        "launcher": TORCHRUN,
        "module": "tests.training.disturbed",
        "env": {"DISTURB": "slow_cache hang"},
    }
    code, output = complete(arguments, **options)
    assert code != 0
    assert series(tmp_path / "run", "step") == [1, 2, 3]
    assert "Timeout: rank 1 (on " in output
    assert output.count("made no progress for 4 s") == 1
    assert "in hang" in (tmp_path / "run/logs/rank1.log").read_text()


def test_a_mistake_is_reported_once_by_several_ranks(tmp_path):
    code, output = complete(flags(tmp_path / "nowhere", tmp_path / "run", "--nproc=2", "--max_restarts=2"))
    assert code == 2
    assert output.count("\n") <= 3
    assert len([line for line in output.splitlines() if "nowhere" in line]) == 1


@pytest.mark.slow
def test_a_wrong_network_interface_is_named(vectors, tmp_path):
    code, output = complete(
        flags(vectors, tmp_path / "run", "--nproc=2"), env={"GLOO_SOCKET_IFNAME": "nosuch0"}
    )
    assert code == 2
    assert "nosuch0" in output
    assert output.count("Set GLOO_SOCKET_IFNAME") == 1


@pytest.mark.slow
def test_a_compiler_failure_is_a_short_message(vectors, tmp_path):
    with pytest.raises(UserError, match=r"torch\.compile failed"):
        run(
            flags(vectors, tmp_path, "--accelerator.compile.enable=true", "--accelerator.compile.backend=tvm")
        )
