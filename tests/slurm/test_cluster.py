"""Real jobs on a real Slurm."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from paceline.cli import slurm
from paceline.errors import UserError
from tests.cli.runs import TRAIN, final_weights, logged_steps, tiny_flags
from tests.data.synthetic import make_dataset
from tests.slurm.cluster import job_field, run, running_cluster, wait_for_end, wait_until, warn_of_time_limit

pytestmark = pytest.mark.slurm

REPOSITORY = Path(__file__).parents[2]
# Enough that a signal, sent through Slurm at the first step, finds a fast machine still training.
STEPS = 500
TWO_CPU_RANKS = ["--slurm.gpus_per_node=0", "--slurm.ranks_per_node=2", "--slurm.cpus_per_rank=1"]


@pytest.fixture(scope="module", autouse=True)
def daemons():
    with pytest.MonkeyPatch.context() as monkeypatch, running_cluster(monkeypatch) as processes:
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        yield processes


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    root = make_dataset(tmp_path_factory.mktemp("slurm") / "data", cameras=(), env_state=True)
    return [*tiny_flags(root), "--policy.dropout=0.1", "--global_batch_size=4", f"--steps={STEPS}"]


@pytest.fixture(scope="module")
def reference(flags, tmp_path_factory):
    """The weights that two local ranks reach with nothing in their way."""
    run_dir = tmp_path_factory.mktemp("reference")
    run(*TRAIN, *flags, "--nproc=2", f"--output_dir={run_dir}")
    return final_weights(run_dir)


def submit(capsys, *flags):
    slurm.run([*flags, *TWO_CPU_RANKS, "--slurm.submit=true"])
    return re.search(r"Submitted job (\d+)", capsys.readouterr().out)[1]


def wait_for_a_step(job, run_dir):
    wait_until(lambda: logged_steps(run_dir) or job_field(job, "JobState") == "FAILED")
    assert logged_steps(run_dir), "".join(log.read_text() for log in run_dir.glob("logs/*"))


def assert_resumed(job, run_dir):
    assert wait_for_end(job) == "COMPLETED"
    assert job_field(job, "Restarts") == "1"
    saved = sorted(int(folder.name) for folder in run_dir.glob("checkpoints/[0-9]*"))
    assert len(saved) == 2
    assert 0 < saved[0] < saved[1] == STEPS
    assert logged_steps(run_dir) == list(range(1, STEPS + 1))
    assert re.search(rf"(?i)resum.*\b0*{saved[0]}\b", (run_dir / "logs/rank0.log").read_text())


def test_the_daemons_listen_on_loopback_alone(daemons):
    sockets = [socket for daemon in daemons for socket in psutil.Process(daemon.pid).net_connections()]
    addresses = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert len(addresses) == 2
    assert all(address.startswith("127.") for address in addresses)


def test_sbatch_reads_names_as_text_and_its_refusal_is_passed_on(flags, tmp_path, capsys):
    name, run_dir = """a "b" 'c' \\ $d `e` #f --hold""", tmp_path / "my run é 100%j"
    job = submit(capsys, *flags, f"--job_name={name}", f"--output_dir={run_dir}", "--slurm.options=[--hold]")
    assert run("squeue", "--noheader", f"--jobs={job}", "--format=%j") == f"{name}\n"
    run("scancel", job)
    with pytest.raises(UserError, match=r"(?i)invalid partition"):
        submit(capsys, *flags, f"--output_dir={run_dir}", "--slurm.partition=absent")


def test_srun_alone_equals_two_local_ranks(flags, reference, tmp_path):
    run("srun", "-n2", "paceline", "train", *flags, f"--output_dir={tmp_path}")
    assert final_weights(tmp_path) == reference


def test_srun_reports_a_typo_once(flags):
    result = subprocess.run(["srun", "-n2", *TRAIN, *flags, "--stesp=1"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("Did you mean --steps?")) == (2, 1)


def test_a_job_is_signalled_requeued_and_ends_with_the_reference_weights(flags, reference, tmp_path, capsys):
    run_dir = tmp_path / """it's my "run" 100%j $HOME"""
    job = submit(capsys, *flags, f"--output_dir={run_dir}")
    wait_for_a_step(job, run_dir)
    warn_of_time_limit(job)
    assert_resumed(job, run_dir)
    assert final_weights(run_dir) == reference
    assert "Traceback" not in (run_dir / f"logs/slurm-{job}.log").read_text()


@pytest.fixture
def submit_stand_in(flags, tmp_path, capsys, monkeypatch):
    """Submits a job whose ranks run a few lines of bash and then idle, with a limit that is about to come."""

    def submit_with(lines, minutes):
        save = f"save() {{ sleep 3; ln -s 000001 {tmp_path}/checkpoints/last; }}"
        (tmp_path / "trainer").write_text(f"#!/bin/bash\n{save}\n{lines}\nwhile :; do sleep 0.5; done\n")
        (tmp_path / "trainer").chmod(0o755)
        (tmp_path / "checkpoints").mkdir()
        monkeypatch.setattr(sys, "executable", str(tmp_path / "trainer"))
        limit = [f"--slurm.save_seconds={60 * minutes - 40}", f"--slurm.options=[--time={minutes}]"]
        return submit(capsys, *flags, f"--output_dir={tmp_path}", *limit)

    return submit_with


def test_slurms_own_warning_requeues_until_an_attempt_saves_nothing(submit_stand_in, tmp_path):
    # Rank 1 leaves at once, and rank 0 takes its time to save, in the first attempt only.
    job = submit_stand_in("trap '((SLURM_PROCID || SLURM_RESTART_COUNT)) || save; exit 138' USR1", minutes=2)
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("FAILED", "1")
    assert (tmp_path / f"logs/slurm-{job}.log").read_text().count("No checkpoint was saved") == 1


def test_a_save_that_outlasts_the_time_limit_is_requeued_too(submit_stand_in, tmp_path):
    lines = "((SLURM_RESTART_COUNT)) && exit\ntrap : USR1\ntrap '((SLURM_PROCID)) || save; exit 138' TERM"
    job = submit_stand_in(lines, minutes=1)
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("COMPLETED", "1")
    assert "Raise --slurm.save_seconds" in (tmp_path / f"logs/slurm-{job}.log").read_text()


def test_scancel_after_the_warning_is_not_undone(submit_stand_in, tmp_path):
    lines = f"trap 'touch {tmp_path}/warned' USR1\ntrap '((SLURM_PROCID)) || save; exit 138' TERM"
    job = submit_stand_in(lines, minutes=5)
    wait_until((tmp_path / "warned").exists)
    run("scancel", job)
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("CANCELLED", "0")
    assert (tmp_path / "checkpoints/last").is_symlink()


@pytest.mark.parametrize("ending", ["scancel", "a killed rank"])
def test_a_job_that_is_ended_otherwise_stays_ended(flags, tmp_path, capsys, ending):
    job = submit(capsys, *flags, "--steps=1000000", f"--output_dir={tmp_path}")
    wait_for_a_step(job, tmp_path)
    listed = [line.split() for line in run("scontrol", "listpids", f"{job}.0").splitlines()[1:]]
    processes = [psutil.Process(int(columns[0])) for columns in listed if int(columns[0]) > 0]
    ranks = [process for process in processes if process.cmdline()[0] == sys.executable]
    assert len(ranks) == 2
    if ending == "scancel":
        run("scancel", job)
    else:
        ranks[0].suspend()  # so that only Slurm can end it
        ranks[1].kill()
    assert wait_for_end(job) == ("CANCELLED" if ending == "scancel" else "FAILED")
    assert job_field(job, "Restarts") == "0"
    assert not psutil.wait_procs(ranks, timeout=10)[1]
    assert (tmp_path / "checkpoints/last").exists() == (ending == "scancel")


def test_the_accelerate_example_requeues_too(flags, reference, tmp_path):
    resources = ["--gres=none", f"--output={tmp_path}/slurm.log"]
    command = ["examples/two_gpus_accelerate.sbatch", *flags, "--accelerator.mixed_precision=no"]
    run_dir = tmp_path / "run"
    job = run("sbatch", "--parsable", *resources, *command, f"--output_dir={run_dir}", cwd=REPOSITORY).strip()
    wait_for_a_step(job, run_dir)
    warn_of_time_limit(job)
    assert_resumed(job, run_dir)
    assert final_weights(run_dir) == reference
