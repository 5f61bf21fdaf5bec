"""Each policy trains, validates and saves on CUDA's code paths. Each check has a wrong twin, which it must catch."""

import contextlib
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.gpu.cases import CASES
from paceline.errors import UserError
from paceline.policies.act.model import ACT
from tests.null_gpu.support import EAGER, GRAPHED, STEPS, faults, flags, observe
from tests.training.support import AUGMENT, ROOT, saved_steps

pytestmark = pytest.mark.null_gpu

VALIDATED = ("--dataset.eval_episodes=[2]", "--ema.enable=true")


@pytest.mark.parametrize("graphs", [False, True], ids=["default", "graphed"])
@pytest.mark.parametrize("kind", CASES)
def test_no_step_waits_and_no_call_is_illegal(kind, graphs, data, vlm, tmp_path):
    # So short a run holds no trial. Without augmentation, SmolVLA steps from its cache of frozen outputs.
    extra = (*(GRAPHED if graphs else ()), *VALIDATED, *[AUGMENT] * (kind != "smolvla"))
    seen = observe(flags(kind, data, vlm, tmp_path, *extra))
    assert faults(seen) == []
    assert seen.train_step.precision.name == "bf16"
    assert seen.steps[-1]["replays"] == graphs
    assert (seen.steps[-1]["launches"] < 50) == graphs
    assert (len(seen.scorings), saved_steps(tmp_path / "run")) == (1, [STEPS])


SETTINGS = {
    "fp16": ("act", "--accelerator.mixed_precision=fp16"),
    "fp32": ("pi0", "--accelerator.mixed_precision=no"),
    "accumulated": ("diffusion", "--accelerator.gradient_accumulation.steps=2"),
    "muon": ("act", "--optimizer.type=muon"),
    "small": (
        "pi05",
        "--optimizer.moment_dtype=bfloat16",
        "--accelerator.activation_checkpointing.mode=full",
    ),
    "traced": ("pi05", "--accelerator.compile.enable=true", "--accelerator.compile.backend=aot_eager"),
    "deterministic": ("pi05", "--cudnn_deterministic=true"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings_record_and_resume(name, data, vlm, tmp_path, request):
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    kind, *extra = SETTINGS[name]
    for steps in (8, 16):
        seen = observe(flags(kind, data, vlm, tmp_path, *GRAPHED, *extra, f"--steps={steps}"))
        assert (faults(seen), len(seen.steps), seen.steps[-1]["replays"]) == ([], 8, 1)


@contextlib.contextmanager
def spoilt(change):
    """ACT with `change` applied to its actions."""
    decode = ACT._decode

    def wrong(*given):
        actions = decode(*given)
        return change(actions) if actions.is_cuda else actions

    with mock.patch.object(ACT, "_decode", wrong):
        yield


def test_a_wait_is_caught(data, vlm, tmp_path):
    reads = partial(spoilt, lambda actions: actions * actions.max().item())
    seen = observe(flags("act", data, vlm, tmp_path, *EAGER, "--steps=3"), reads)
    assert faults(seen) == ["step 2 waits", "step 3 waits"]


def test_a_tensor_left_on_the_host_is_caught(data, vlm, tmp_path):
    mixes = partial(spoilt, lambda actions: actions + torch.ones(actions.shape))
    with pytest.raises(RuntimeError, match="same device"):
        observe(flags("act", data, vlm, tmp_path, *EAGER), mixes)


def record_an_illegal_call(*places):
    def asks_the_stream(actions):
        with contextlib.suppress(RuntimeError):  # as a library might, so that only the recording tells
            torch.cuda.current_stream().query()
        return actions

    with pytest.raises(UserError, match="failed to record"):
        observe(flags("act", *places, *GRAPHED), partial(spoilt, asks_the_stream))


def test_an_illegal_call_is_caught(data, vlm, tmp_path):
    """In a process of its own, since torch doesn't recover."""
    program = (
        "import sys; from tests.null_gpu.test_policies import record_an_illegal_call; "
        "from benchmarks.gpu.null_gpu import counts; "
        "record_an_illegal_call(*sys.argv[1:]); print('illegal:', counts()['illegal'])"
    )
    command = [sys.executable, "-c", program, data, vlm, tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "illegal: 1" in finished.stdout, finished.stderr
