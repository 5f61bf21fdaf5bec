"""The GPU benchmark finds LeRobot and runs it, here at tiny size: on a CPU, and on the null GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks.gpu import null_gpu
from tests.gpu.test_commands import BENCHMARK, ROOT, rows

KINDS = ("act", "diffusion", "smolvla")


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_default_is_measured_against_lerobot(device):
    if device == "cuda" and (reason := null_gpu.obstacle()):
        pytest.skip(reason)
    mock = ("-m", "benchmarks.gpu.null_gpu") * (device == "cuda")
    command = [
        sys.executable,
        *mock,
        *BENCHMARK,
        "--tiny",
        f"--device={device}",
        "--cases",
        *KINDS,
        "--minutes=60",
    ]
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1"}  # the mock has no Triton, and a CPU would take minutes
    finished = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found = rows(finished.stdout)
    assert {len(found[kind, "LeRobot", precision]) for kind in KINDS for precision in ("fp32", "bf16")} == {6}
    assert {job[0] for job in found if job[1] == "LeRobot+compiled"} == {"diffusion", "smolvla"}
    assert finished.stdout.count("× LeRobot's best") == len(KINDS)
    assert "Not measured" not in finished.stdout
