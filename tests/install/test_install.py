"""Paceline as users get it: in a new environment, away from the checkout, with no extras."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def output_of(*command, cwd, code=0):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    result = subprocess.run(command, cwd=cwd, env=clean, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode == code, result.stdout.decode()
    return result.stdout.decode()


def wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    output_of(UV, "build", "-q", "--python", sys.executable, "--out-dir", folder / "dist", cwd=ROOT)
    return next(folder.glob("dist/*.whl"))


def git_url(_folder):
    return f"paceline @ git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_after_installing(source, tmp_path):
    python, paceline = tmp_path / "env/bin/python", tmp_path / "env/bin/paceline"
    output_of(UV, "venv", "-q", "--python", sys.executable, "env", cwd=tmp_path)
    output_of(UV, "pip", "install", "-q", "--python", python, source(tmp_path), cwd=tmp_path)

    package = Path(
        output_of(python, "-c", "import paceline; print(paceline.__path__[0])", cwd=tmp_path).strip()
    )
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert output_of(paceline, "--version", cwd=tmp_path) == f"paceline {version}\n"
    assert "--batch_size" in output_of(paceline, "train", "--help", cwd=tmp_path)

    success = re.search(r"^success: (\d+)%$", output_of(paceline, "demo", cwd=tmp_path), re.MULTILINE)
    assert int(success[1]) >= 80
    assert "<video" in (tmp_path / "outputs/demo/report.html").read_text()

    train = ("train", "--dataset.root=outputs/demo/dataset")
    for extra, command in {
        "vla": (*train, "--policy.type=smolvla"),
        "lerobot": (*train, "--policy.type=vqbet"),
        "wandb": (*train, "--policy.path=outputs/demo/run", "--wandb.enable=true"),
        "pusht": ("eval", "--policy.path=outputs/demo/run", "--env.type=pusht"),
    }.items():
        refusal = output_of(paceline, *command, cwd=tmp_path, code=2)
        assert f"paceline[{extra}]" in refusal
        assert "Traceback" not in refusal
