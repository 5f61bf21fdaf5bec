"""Real jobs on a real Slurm."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from paceline.cli import slurm
from paceline.errors import UserError
from tests.cli.runs import TRAIN, final_weights, logged_steps, tiny_flags
from tests.data.synthetic import make_dataset
from tests.launch.cluster import (
    job_field,
    preempt,
    run,
    running_cluster,
    wait_for_end,
    wait_until,
    warn_of_time_limit,
)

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


def step_processes(step):
    listed = [line.split() for line in run("scontrol", "listpids", step).splitlines()[1:]]
    return [psutil.Process(int(columns[0])) for columns in listed if int(columns[0]) > 0]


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


def test_only_the_task_itself_is_signalled(tmp_path):
    """As under proctrack/cgroup, Slurm's default. The other tests mean little without this."""
    child = f"trap 'touch {tmp_path}/child' USR1; touch {tmp_path}/ready; while :; do sleep 0.1; done"
    task = f"trap 'sleep 1; touch {tmp_path}/task; kill $!' USR1; bash -c {shlex.quote(child)} & wait"
    script = f"--wrap=srun bash -c {shlex.quote(task)}"
    job = run("sbatch", "--parsable", "--output=/dev/null", script).strip()
    wait_until((tmp_path / "ready").exists)
    run("scancel", "--signal=USR1", job)
    wait_until((tmp_path / "task").exists)
    run("scancel", job)
    assert not (tmp_path / "child").exists()


@pytest.mark.parametrize("event", ["the time limit", "preemption"])
def test_a_job_is_signalled_requeued_and_ends_with_the_reference_weights(
    flags, reference, tmp_path, capsys, event
):
    run_dir = tmp_path / """it's my "run" 100%j $HOME"""
    job = submit(capsys, *flags, f"--output_dir={run_dir}", "--slurm.partition=grace")
    wait_for_a_step(job, run_dir)
    preempt() if event == "preemption" else warn_of_time_limit(job)
    assert_resumed(job, run_dir)
    assert final_weights(run_dir) == reference
    assert "Traceback" not in (run_dir / f"logs/slurm-{job}.log").read_text()


@pytest.fixture
def submit_stand_in(flags, tmp_path, capsys, monkeypatch):
    """Submits a job whose ranks run a few lines of bash and then idle, with a limit that is about to come."""

    def submit_with(lines, minutes, *more):
        save = f"save() {{ sleep 3; ln -s 000001 {tmp_path}/checkpoints/last; }}"
        (tmp_path / "trainer").write_text(f"#!/bin/bash\n{save}\n{lines}\nwhile :; do sleep 0.5; done\n")
        (tmp_path / "trainer").chmod(0o755)
        (tmp_path / "checkpoints").mkdir()
        monkeypatch.setattr(sys, "executable", str(tmp_path / "trainer"))
        limit = [f"--slurm.save_seconds={60 * minutes - 40}", f"--slurm.options=[--time={minutes}]"]
        return submit(capsys, *flags, f"--output_dir={tmp_path}", *limit, *more)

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


# Slurm's warning would come at once under the stand-in's own limit.
NO_WARNING = "--slurm.options=[--time=60]"


@pytest.mark.parametrize(
    ("partition", "on_term"),
    [
        ("main", "((SLURM_PROCID)) || save"),
        ("grace", "((SLURM_PROCID)) || save"),
        ("grace", ":"),
        ("brief", "((SLURM_PROCID)) || { sleep 5; save; }"),
    ],
    ids=["no grace time", "grace time", "nothing to save yet", "a save that outlasts the grace time"],
)
def test_a_preempted_job_is_requeued_once(submit_stand_in, tmp_path, partition, on_term):
    lines = f"((SLURM_RESTART_COUNT)) && exit 1\ntrap '{on_term}; exit 143' TERM\ntouch {tmp_path}/up$SLURM_PROCID"
    job = submit_stand_in(lines, 5, NO_WARNING, f"--slurm.partition={partition}")
    wait_until(lambda: len(list(tmp_path.glob("up?"))) == 2)
    preempt()
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("FAILED", "1")
    assert (tmp_path / "checkpoints/last").is_symlink() == ("save" in on_term)


def test_scancel_in_the_grace_time_is_not_undone(submit_stand_in, tmp_path):
    second = "trap '((SLURM_PROCID)) || save; exit 143' TERM"
    lines = f'trap "{second}; touch {tmp_path}/warned$SLURM_PROCID" TERM\ntouch {tmp_path}/up$SLURM_PROCID'
    job = submit_stand_in(lines, 5, NO_WARNING, "--slurm.partition=grace")
    wait_until(lambda: len(list(tmp_path.glob("up?"))) == 2)
    preempt()
    wait_until(lambda: len(list(tmp_path.glob("warned?"))) == 2)
    run("scancel", job)
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("CANCELLED", "0")
    assert (tmp_path / "checkpoints/last").is_symlink()


@pytest.mark.parametrize("ending", ["scancel", "a killed rank"])
def test_a_job_that_is_ended_otherwise_stays_ended(flags, tmp_path, capsys, ending):
    job = submit(capsys, *flags, "--steps=1000000", f"--output_dir={tmp_path}")
    wait_for_a_step(job, tmp_path)
    ranks = [process for process in step_processes(f"{job}.0") if process.cmdline()[0] == sys.executable]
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


def submit_example(name, flags, run_dir, *options):
    options = ["--parsable", "--gres=none", f"--output={run_dir.parent}/slurm.log", *options]
    command = [f"examples/{name}", *flags, "--accelerator.mixed_precision=no", f"--output_dir={run_dir}"]
    if name.endswith(".sh"):  # in place, since sbatch would copy it away from its config
        command = [f"--wrap=exec {shlex.join(command)}"]
    job = run("sbatch", *options, *command, cwd=REPOSITORY).strip()
    wait_for_a_step(job, run_dir)
    return job


@pytest.mark.parametrize("event", ["the time limit", "preemption"])
def test_the_accelerate_example_requeues_too(flags, reference, tmp_path, event):
    job = submit_example("two_gpus_accelerate.sbatch", flags, tmp_path / "run", "--partition=brief")
    if event == "preemption":
        # However fast the machine, the ranks are still training when the grace time ends.
        ranks = [each for each in step_processes(job) if "RANK" in each.environ()]
        for rank in ranks:
            rank.suspend()
        preempt()
        wait_until(lambda: job_field(job, "JobState") != "RUNNING")
        for rank in ranks:
            rank.resume()
    else:
        warn_of_time_limit(job)
    assert_resumed(job, tmp_path / "run")
    assert final_weights(tmp_path / "run") == reference


@pytest.mark.parametrize("name", ["one_gpu.sh", "one_gpu_accelerate.sh", "two_gpus_accelerate.sbatch"])
def test_each_example_saves_on_scancel_and_stays_ended(flags, tmp_path, name):
    flags = [flag for flag in flags if not flag.startswith("--global_batch_size")]
    job = submit_example(name, [*flags, "--steps=1000000"], tmp_path / "run")
    run("scancel", job)
    assert (wait_for_end(job), job_field(job, "Restarts")) == ("CANCELLED", "0")
    assert (tmp_path / "run/checkpoints/last").exists()
