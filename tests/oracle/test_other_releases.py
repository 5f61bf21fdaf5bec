"""Files that other releases of LeRobot really write. Each is unpacked over this environment's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paceline
from paceline.cli.flags import parse_train

pytestmark = [pytest.mark.oracle, pytest.mark.slow]

HERE = Path(__file__).parent
UV = HERE.parents[1] / ".venv/bin/uv"


@pytest.fixture(scope="module", params=["0.3.2", "0.3.3", "0.4.0", "0.4.4", "0.5.1", "0.6.1"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    packages = [f"lerobot=={request.param}", "pyserial", "deepdiff", "orderly-set", "cachebox", "jsonlines"]
    if request.param < "0.6":
        packages += [
            "draccus==0.10.0",
            "mergedeep",
            "toml",
            "typing-inspect",
            "mypy-extensions",
            "pyyaml-include<2",
        ]
    install = [UV, "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", folder / "packages", *packages], check=True)
    env = os.environ | {"PYTHONPATH": str(folder / "packages"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, HERE / "other_release.py", folder], cwd=folder, env=env, check=True)
    return folder


def test_its_train_configs_are_read(written):
    kinds = {run.name.removesuffix("_run") for run in written.glob("*_run")}
    assert kinds >= {"act", "diffusion", "smolvla", "pi0"}
    for kind in kinds:
        config = parse_train([f"--config_path={written}/{kind}_run/train_config.json"])
        assert (config.policy.type, config.steps, config.dataset.repo_id) == (kind, 123, "me/robot")
        assert (config.env and config.env.type) == {"act": "aloha", "diffusion": "pusht"}.get(kind)
        assert config.optimizer.lr is None, "the copy of the preset was taken for a choice"


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_its_checkpoint_acts_alike(written, kind, monkeypatch):
    def no_noise(specs, count, **_):
        return {name: torch.zeros(count, *spec.shape) for name, spec in specs.items()}

    monkeypatch.setattr("paceline.inference.predictor.draw", no_noise)
    seen = {key: value.numpy() for key, value in load_file(written / f"{kind}.safetensors").items()}
    expected, agent = seen.pop("action"), paceline.load_policy(written / kind, device="cpu")
    for action in expected:
        assert agent.act(seen) == pytest.approx(action, abs=1e-4)
