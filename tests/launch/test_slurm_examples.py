import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.runs import TRAIN, logged_steps, tiny_flags
from tests.data.synthetic import make_dataset
from tests.launch.cluster import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(("script", "precision"), [("one_gpu.sh", "fp32"), ("one_gpu_accelerate.sh", "bf16")])
def test_the_example_trains(tmp_path, script, precision):
    flags = tiny_flags(make_dataset(tmp_path / "data", cameras=(), env_state=True))
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        [EXAMPLES / script, *flags, "--steps=2"],
        cwd=tmp_path,
        env=os.environ | path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    run_dir = tmp_path / "outputs" / script.removesuffix(".sh")
    assert logged_steps(run_dir) == [1, 2]
    assert json.loads((run_dir / "config.json").read_text())["batch_size"] == 64
    assert precision in result.stdout + result.stderr


@pytest.mark.slow
def test_a_lone_process_saves_when_accelerate_dies_of_sigterm(tmp_path):
    flags = tiny_flags(make_dataset(tmp_path / "data", cameras=(), env_state=True))
    config = f"--config_file={EXAMPLES}/accelerate/one_gpu.yaml"
    command = [sys.executable, "-m", "accelerate.commands.launch", config, *TRAIN[1:], *flags]
    with psutil.Popen([*command, "--steps=1000000", f"--output_dir={tmp_path / 'run'}"]) as launcher:
        wait_until(lambda: logged_steps(tmp_path / "run") or launcher.poll() is not None)
        trainers = launcher.children()
        launcher.terminate()
    assert not psutil.wait_procs(trainers, timeout=120)[1]
    assert (tmp_path / "run/checkpoints/last").exists()
