"""What can be known of a Mac without one, and one test that needs it."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.cases import CASES
from paceline.checkpoint.folder import sync
from paceline.device.selection import take_device
from paceline.device.transfer import moved
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.launch.placement import Placement
from tests.gpu.support import as_on_a_gpu, gap, tiny_rig, train, without_kinks
from tests.optim.test_optimization import flat, make_model, train_ours
from tests.training.support import ROOT, flags, narrow_resnet, saved_steps

CPU = World(Placement(), torch.device("cpu"))


@pytest.fixture
def apple_gpu():
    with (
        mock.patch("torch.backends.mps.is_available", return_value=True),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        yield


def test_the_gpu_is_chosen_for_one_process(apple_gpu):
    chosen = [take_device(None), take_device("mps"), take_device("cpu"), take_device(None, ranks=2)]
    assert [device.type for device in chosen] == ["mps", "mps", "cpu", "cpu"]
    with pytest.raises(UserError, match="takes one process, not 2"):
        take_device("mps", ranks=2)


def test_a_gpu_that_is_not_there_is_refused():
    with (
        mock.patch("torch.backends.mps.is_available", bool),
        pytest.raises(UserError, match="no such Apple GPU"),
    ):
        take_device("mps")


@pytest.mark.parametrize("error", [None, OSError(errno.ENOTSUP, "")], ids=["local disk", "network disk"])
def test_files_are_flushed_through_the_drives_cache(error, tmp_path):
    with (
        mock.patch.object(fcntl, "F_FULLFSYNC", 51, create=True),
        mock.patch("fcntl.fcntl", side_effect=error) as control,
        mock.patch("os.fsync") as fsync,
    ):
        sync(tmp_path)
    assert (control.call_args.args[1], fsync.called) == (51, error is not None)


def test_nothing_else_calls_fsync():
    callers = [path.name for path in (ROOT / "src").rglob("*.py") if "os.fsync(" in path.read_text()]
    assert callers == ["disk.py"]


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
def test_steps_are_clipped_and_skipped_though_the_fused_kernels_do_neither(kind):
    from paceline.optim import optimizer

    def heedless(rule):
        return lambda *given, **named: rule(*given, **named | {"grad_scale": None, "found_inf": None})

    settings, ours, usual = {"type": kind, "lr": 0.05, "grad_clip_norm": 5.0}, make_model(), make_model()
    train_ours(usual, settings, scaled=True, poisoned=(3,))
    rules = {name: heedless(getattr(optimizer, name)) for name in ("adam", "sgd")}
    with mock.patch.multiple(optimizer, _IGNORE_DIVISOR_AND_SKIP=("cpu",), **rules):
        train_ours(ours, settings, scaled=True, poisoned=(3,))
    torch.testing.assert_close(flat(ours), flat(usual))


class Doubles(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
            self.operators.add(operator)
        return result


@pytest.mark.parametrize(
    "kind", [k if k == "pi05" else pytest.param(k, marks=pytest.mark.slow) for k in CASES]
)
def test_no_step_or_prediction_needs_float64(kind):
    def operators_in_float64():
        with as_on_a_gpu(CPU.device), narrow_resnet(), tiny_rig(kind, CPU) as rig:
            predictor, observed = rig.predictor(), rig.observations(0)
            with Doubles() as seen:
                rig.step()
                with predictor.evaluating():
                    predictor.actions(*observed)
        return seen.operators

    assert operators_in_float64()
    with mock.patch("paceline.device.precision._LACK_FLOAT64", ("cpu",)):
        assert not operators_in_float64()
        assert moved({"x": torch.ones(1).double()}, CPU.device)["x"].dtype == torch.float32


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="PyTorch sees no Apple GPU")
@pytest.mark.parametrize("kind", CASES)
@without_kinks()
def test_a_real_one_trains_as_the_cpu_does(kind):
    def outcome(device):
        with tiny_rig(kind, World(Placement(), take_device(device)), augment=False) as rig:
            for module in rig.train_step.policy.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.0
            return train(rig)

    assert gap(outcome("mps"), outcome("cpu")) < 0.02


AS_ON_MACOS = """
import mmap, os, sys
import numpy, torch, av, psutil, pyarrow, filelock, multiprocessing.synchronize  # these must know the truth
linux = "sched_getaffinity sched_setaffinity sched_setscheduler SCHED_BATCH posix_fadvise posix_fallocate fdatasync"
for name in (linux + " memfd_create copy_file_range splice pipe2 eventfd getxattr O_DIRECT O_TMPFILE fork").split():
    if name != "fork" or __name__ == "__main__":
        setattr(os, name, None), delattr(os, name)
for name in ("MAP_POPULATE", "MADV_HUGEPAGE", "MADV_DONTFORK", "MADV_REMOVE"):
    vars(mmap).pop(name, None)
"""
OWN_DATASET = """
import paceline, paceline.data.map_style.reader as reader, types
reader.sys = types.SimpleNamespace(platform="darwin")

class Model(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"]).square().mean()

if {guard}:
    config = paceline.TrainConfig(output_dir=sys.argv[1], steps=2, batch_size=2, num_workers=1)
    paceline.train(config, policy=Model(3, 1), dataset=[{{"x": torch.ones(3)}}] * 4)
"""


def python(folder, program, *arguments):
    (script := Path(folder, "script.py")).write_text(AS_ON_MACOS + program)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, script, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_a_run_needs_no_call_that_only_linux_has(two_cameras, tmp_path):
    arguments = flags(two_cameras, tmp_path / "run", "--steps=2", "--dataset.eval_episodes=[0]")
    finished = python(tmp_path, "from paceline.cli.main import main; main()", "train", *arguments)
    assert (finished.returncode, saved_steps(tmp_path / "run")) == (0, [2]), finished.stderr


@pytest.mark.slow
def test_a_users_dataset_is_read_without_a_fork(tmp_path):
    finished = python(tmp_path, OWN_DATASET.format(guard='__name__ == "__main__"'), tmp_path / "run")
    assert (finished.returncode, saved_steps(tmp_path / "run")) == (0, [2]), finished.stderr
    unguarded = python(tmp_path, OWN_DATASET.format(guard=True), tmp_path / "other")
    assert 'must train under `if __name__ == "__main__":`' in unguarded.stderr
