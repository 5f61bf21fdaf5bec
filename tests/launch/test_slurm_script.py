"""What `paceline slurm` writes and refuses. test_slurm_cluster.py gives the script to a real Slurm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.cli import slurm
from paceline.errors import UserError

AWKWARD = """it's "$(touch x)" `touch x` ; # é 100%"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*flags):
    slurm.run(["--policy.type=act", "--dataset.root=data", "--output_dir=run", *flags])
    return Path("run/job.sbatch").read_text()


def test_one_task_for_each_gpu(capsys):
    script = write(
        "--slurm.nodes", "4", "--steps", "9", "--slurm.gpus_per_node=8", "--slurm.options=[--mem=0]"
    )
    directives = [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]
    assert {"--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--signal=B:USR1@180"} < set(directives)
    assert directives[-1] == "--mem=0"
    assert "    --steps\n    9\n)" in script
    assert Path("run/logs").is_dir()
    assert f"sbatch {Path.cwd()}/run/job.sbatch" in capsys.readouterr().out


def test_the_shell_hands_each_flag_on_as_it_was_typed(tmp_path):
    flags = [f"--job_name={AWKWARD}", "--wandb.notes", "two\n#SBATCH lines\\", f"--dataset.root={AWKWARD}"]
    write(*flags)
    srun = tmp_path / "srun"
    srun.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))\nsys.exit(7)\n")
    srun.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = subprocess.run(["bash", "run/job.sbatch"], env=os.environ | path, capture_output=True, text=True)
    assert json.loads(job.stdout)[-len(flags) :] == flags
    assert job.returncode == 7
    assert not Path("x").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--stesp=1", "Did you mean --steps"),
        ("--nodes=2", "Did you mean --slurm.nodes"),
        ("--slurm.node=2", "Did you mean --slurm.nodes"),
        ("--output_dir=null", "Add --output_dir"),
        ("--output_dir=a\\b", "no backslash"),
        ("--nproc=2", "in place of --nproc"),
        ("--save_checkpoint=false", "without saving"),
        ("--slurm.ranks_per_node=2", "Each GPU gets one rank"),
        ("--slurm.time=4h", "not a time limit"),
        ("--slurm.time=4:00", "no time to train"),
        ("--slurm.time=0-0:4", "no time to train"),
        ("--slurm.options=[--mem 4G]", "Write --name=value"),
        ("--slurm.partition=a\ntouch x", "line break"),
    ],
)
def test_a_job_that_would_fail_is_refused_before_it_queues(flag, message):
    with pytest.raises(UserError, match=message):
        write(flag)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env.type=gym", "needs a Gymnasium id"),
        ("--env.type=demo --env.obs_type=pixels", "doesn't take --env.obs_type"),
        ("--env.type=gym --env.task=A-v0 --env.visualization_width=99", "take --env.visualization_width"),
    ],
)
def test_a_simulators_settings_are_checked_before_it_queues_and_without_its_package(
    flags, message, monkeypatch
):
    monkeypatch.setitem(sys.modules, "paceline.envs.gym", None)
    with pytest.raises(UserError, match=message):
        write(*flags.split())


def test_submitting_without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="there is no sbatch here"):
        write("--slurm.submit")
    assert Path("run/job.sbatch").is_file()
