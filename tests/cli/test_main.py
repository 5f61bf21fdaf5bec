import subprocess
import sys
import types
from importlib.metadata import version

import pytest

from paceline.cli import main as entry
from paceline.cli.flags import parse_train
from paceline.errors import Interrupted, UserError

SECOND_OF_SRUN = {f"SLURM_{name}": "1" for name in ("PROCID", "LOCALID", "JOB_ID", "STEP_ID")} | {
    "SLURM_NODEID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_STEP_NODELIST": "localhost",
}


def torchrun(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


@pytest.fixture
def command(monkeypatch):
    """Run `main` with a body of the test's own as `paceline check`, and return its exit code and waits."""

    def run(body, **environment):
        for name in ("RANK", "SLURM_PROCID", "SLURM_STEP_ID"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        waits = []
        monkeypatch.setattr(entry.time, "sleep", waits.append)
        monkeypatch.setitem(sys.modules, "paceline.cli.check", types.SimpleNamespace(run=body))
        with pytest.raises(SystemExit) as exit_:
            entry.main(["check"])
        return exit_.value.code, waits

    return run


def raising(error):
    def body(argv):
        raise error

    return body


@pytest.mark.parametrize(
    ("environment", "speaks"),
    [
        ({}, True),
        (torchrun(0), True),
        (torchrun(1), False),
        (SECOND_OF_SRUN, False),
        ({"SLURM_PROCID": "1"}, True),
        (SECOND_OF_SRUN | torchrun(0), True),
    ],
)
def test_one_rank_reports_the_notices_and_the_mistake(command, capsys, environment, speaks):
    flags = ["--policy.type=act", "--persistent_workers=true", "--stesp=1"]
    assert command(lambda argv: parse_train(flags), **environment) == (2, [] if speaks else [2.0])
    printed = capsys.readouterr().err
    assert (printed.count("--stesp"), printed.count("--persistent_workers")) == (speaks, speaks)


def test_any_rank_reports_an_error_of_the_engine(command, capsys):
    assert command(raising(UserError("No such video.")), **torchrun(1)) == (2, [])
    assert command(raising(Interrupted("", 15)), **torchrun(0)) == (143, [])
    assert command(raising(KeyboardInterrupt())) == (130, [])
    assert capsys.readouterr().err == "No such video.\n"


def test_version_and_unknown_command(capsys):
    entry.main(["--version"])
    assert capsys.readouterr().out == f"paceline {version('paceline')}\n"
    with pytest.raises(SystemExit, match="2"):
        entry.main(["trian"])
    assert "Did you mean `paceline train`?" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "eval"])
def test_help_fits_two_screens(capsys, name):
    entry.main([name, "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert sum(-(-len(line) // 80) or 1 for line in lines) <= 2 * 30
    assert "Evaluation" in lines


def test_the_list_of_commands_fits_80_columns(capsys):
    entry.main([])
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 80


def test_help_on_a_word_or_a_policy(capsys):
    entry.main(["train", "--help", "keep_last"])
    assert capsys.readouterr().out.startswith("--keep_last=0\n    Delete all but")
    entry.main(["train", "--policy.type=act", "--help"])
    assert "--policy.chunk_size=100\n" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        entry.main(["train", "--help", "vqbet"])
    assert "--policy.type=vqbet --help" in capsys.readouterr().err


def test_parsing_and_help_load_no_heavy_library():
    script = """
import runpy, sys
from paceline.cli.flags import parse_train
for kind in ("act", "diffusion"):
    parse_train([f"--policy.type={kind}", "--dataset.episodes=[1]", "--env.type=pusht"])
sys.argv = ["paceline", "train", "--help"]
runpy.run_module("paceline", run_name="__main__")
print(sorted({"torch", "pyarrow", "huggingface_hub", "rich", "av"} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("Usage: paceline train")
    assert output.endswith("\n[]\n")


def test_a_folder_named_lerobot_is_not_taken_for_the_package(tmp_path):
    (tmp_path / "lerobot").mkdir()
    command = [sys.executable, "-m", "paceline", "train", "--policy.type=unheard_of", "--dataset.root=data"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, "'unheard_of' is unknown" in ended.stderr) == (2, True)
