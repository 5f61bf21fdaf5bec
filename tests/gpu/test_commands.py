"""`make test-gpu` and the benchmark, on a CPU, with no library but those that they promise to need."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from benchmarks.gpu.__main__ import headline
from benchmarks.gpu.cases import CASES
from paceline.rng import draw

ROOT = Path(__file__).parents[2]
BENCHMARK = ("-m", "benchmarks.gpu")
TINY = (*BENCHMARK, "--device=cpu", "--tiny")


def python(*arguments, bare=True):
    """Without a GPU, and with Paceline from the source tree."""
    paths = [ROOT / "src", ROOT, *[Path(__file__).with_name("bare")] * bare]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)


def rows(output):
    """The cells of the tables' rows, by policy, path and precision."""
    found = {}
    for line in output.splitlines():
        words = line.replace(",", "").split()
        if words[:1] == ["tiny"]:
            kind = words[1]
        elif len(words) > 2 and words[1] in ("fp32", "bf16", "fp16", "own"):
            found[kind, words[0], words[1]] = words[2:]
    return found


@pytest.mark.parametrize("module", ["paceline.checkpoint.run_folder", "paceline.data.media.video", "yaml"])
def test_the_bare_machine_lacks_other_libraries(module):
    assert "which a bare machine lacks" in python("-c", f"import {module}").stderr


@pytest.mark.slow
def test_without_a_gpu_the_tests_say_so():
    finished = python("-m", "pytest", "-q", "-rs", "-m", "gpu", "tests/gpu")
    assert finished.returncode == 0, finished.stdout
    assert "PyTorch sees no GPU" in finished.stdout
    assert "passed" not in finished.stdout


def test_without_a_gpu_the_benchmark_says_so():
    finished = python(*BENCHMARK)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert finished.stderr.startswith("PyTorch sees no GPU")


@pytest.mark.slow
def test_the_tests_run_on_a_bare_machine():
    files = [f"tests/gpu/test_{name}.py" for name in ("feeding", "graphs", "steps", "ranks")]
    finished = python("-m", "pytest", "-q", "-m", "not gpu", "-k", "test_ranks or not slow", *files)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.slow
def test_the_benchmark_runs_on_a_bare_machine():
    paths = ("--paths", "baseline", "eager", "graphed", "compiled", "compiled+graphed")
    settings = ("--precisions", "bf16", "no", "fp16", "--backend=eager", "--peak-tflops=1e-3", "--minutes=60")
    finished = python(*TINY, "--cases", "smolvla", "pi0", *paths, *settings)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("against Paceline's plain eager path") == 2
    found = rows(finished.stdout)
    assert len(found) == 11 + 6
    assert any(cell.endswith("%") for cell in found["pi0", "eager", "bf16"])
    for precision in ("fp32", "bf16", "fp16"):
        default, graphed = (found["smolvla", path, precision] for path in ("eager", "graphed"))
        assert len(default) == len(graphed) == 9
        assert graphed[-1] == default[-1]  # the gap of the actions
        assert (float(default[-1]) == 0) == (precision == "fp32")


def test_the_headline_is_against_lerobots_fastest_form_and_names_what_is_missing():
    results = {
        ("smolvla", "default", "own"): {"step_s": 0.02, "layout": "CUDA graphs", "mfu_s": 0.005},
        ("smolvla", "LeRobot", "bf16"): {"step_s": 0.12},
        ("smolvla", "LeRobot", "no"): {"step_s": 0.1},
        ("smolvla", "plain", "no"): {"step_s": 0.01},
        ("smolvla", "LeRobot+compiled", "bf16"): {"problem": "out of time"},
    }
    assert headline(CASES["smolvla"], list(results), results) == (
        "smolvla: 20.0 ms a step (CUDA graphs), 25% MFU, 5.00× LeRobot's best (LeRobot, fp32: 100.0 ms). "
        "Aim on an H100: 5×. Not measured: LeRobot+compiled, bf16 (out of time)."
    )


@pytest.mark.slow
def test_a_failing_variant_loses_no_other_figure():
    variants = ("--paths", "compiled", "compiled+graphed", "eager", "--precisions=no", "--backend=missing")
    finished = python(*TINY, "--cases=act", *variants, "--minutes=60")
    assert finished.returncode == 1
    assert finished.stderr.count("torch.compile has no backend missing") == 2
    found = rows(finished.stdout)
    assert found["act", "compiled", "fp32"] == found["act", "compiled+graphed", "fp32"] == ["FAILED"]
    assert float(found["act", "eager", "fp32"][0]) > 0


@pytest.mark.slow
def test_what_is_left_when_the_time_is_up_is_skipped():
    finished = python(*TINY, "--cases=act", "--paths=eager", "--precisions=no", "--minutes=0.001")
    assert rows(finished.stdout) == {("act", "eager", "fp32"): ["out", "of", "time"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "millions"), {"act": 52, "diffusion": 263, "smolvla": 403, "pi0": 3238}.items()
)
def test_the_full_size_cases_are_the_published_models_and_take_their_batches(kind, millions, tmp_path):
    dataset = CASES[kind].dataset()
    config = CASES[kind].policy(dataset, tmp_path)
    processor = config.build_processor(dataset.stats)
    with torch.device("meta"):
        policy = config.build()
    assert round(sum(each.numel() for each in policy.parameters()) / 1e6) == millions
    batch = processor(processor.on_host(dataset.samples(config.windows()).gather(np.arange(2))))
    draws = draw(policy.loss_draws(), seed=0, step=1, first=0, count=2)
    sums = policy(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), (batch, draws)))
    assert sums.keys() == policy.loss_terms().keys()
