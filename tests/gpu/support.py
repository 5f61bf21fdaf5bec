"""Tiny runs of the real step on synthetic data. Like all of tests/gpu, this needs no dataset reader."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.rig import open_rig
from benchmarks.gpu.tape import graphs_on
from paceline.config.dataset import DatasetConfig, ImageTransformsConfig
from paceline.config.optimizer import EmaConfig, OptimizerConfig, SchedulerConfig
from paceline.config.parallel import AcceleratorConfig
from paceline.device.selection import tune_kernels
from paceline.distributed.parallelize import materialize, store_channels_last
from paceline.distributed.shards import whole
from paceline.policies.resnet.config import RESNETS, Architecture

STEPS = 9


def each_policy(*quick):
    """Every policy in every precision, of which `make test` runs the pairs in `quick`."""
    pairs = [(kind, precision) for kind in CASES for precision in ("no", "bf16", "fp16")]
    cases = [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]
    return pytest.mark.parametrize(("kind", "precision"), cases)


@contextlib.contextmanager
def as_on_a_gpu(device):
    """With a run's kernels, but for TF32, which would round more than the comparisons allow."""
    with graphs_on(device), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        tune_kernels(deterministic=False)
        torch.backends.cuda.matmul.allow_tf32 = False
        yield


@contextlib.contextmanager
def kernels(channels_last):
    """Choose their layout, whatever the device."""

    def then_reordered(policy, *devices):
        materialize(policy, *devices)
        if channels_last:
            store_channels_last(policy)

    with mock.patch.multiple(
        "paceline.distributed.parallelize", materialize=then_reordered, store_channels_last=mock.Mock()
    ):
        yield


@contextlib.contextmanager
def without_kinks():
    """For runs that round differently. In so small a batch, one ReLU that flips moves an update by 3%."""
    smooth = SimpleNamespace(**vars(F))
    smooth.relu, smooth.max_pool2d = F.silu, lambda x, *_, **__: x[:, :, ::2, ::2]
    with (
        mock.patch("paceline.policies.resnet.model.F", smooth),
        mock.patch.object(torch.Tensor, "relu_", F.silu),
    ):
        yield


@contextlib.contextmanager
def tiny_rig(kind, world, precision="no", *, augment=True, settings=None, **accelerator):
    """The rate and the average's decay differ in every step. The rates are exact in float32."""
    defaults = {
        "optimizer": OptimizerConfig(type="sgd", lr=2**-8, momentum=0.5),
        "scheduler": SchedulerConfig(type="constant_with_warmup", num_warmup_steps=16),
        "use_policy_training_preset": False,
        "ema": EmaConfig(enable=True),
        "dataset": DatasetConfig(image_transforms=ImageTransformsConfig(enable=augment)),
        "num_workers": 0,
    }
    accelerator = AcceleratorConfig(precision, **accelerator)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(RESNETS, resnet18=Architecture((1, 1, 1, 1), bottleneck=False)),
        open_rig(
            CASES[kind].shrunk(), world, Path(scratch), accelerator, **defaults | (settings or {})
        ) as rig,
    ):
        if precision == "fp16":
            # From its usual start, most of so short a run would be skipped.
            rig.train_step.guard.scale.fill_(256)
        yield rig


@dataclass
class Outcome:
    losses: torch.Tensor
    update: torch.Tensor
    averaged_update: torch.Tensor
    running_stats: torch.Tensor
    forward_calls: int


def train(rig, steps=STEPS):
    def flat(tensors):
        return torch.cat([whole(each.detach()).flatten().cpu() for each in tensors])

    train_step, calls, losses = rig.train_step, [], []
    weights, averages = train_step.optimizer.parameters.values(), train_step.ema.weights.values()
    start = flat(weights)
    train_step.policy.register_forward_pre_hook(lambda *_: calls.append(None))
    for _ in range(steps):
        rig.step()
        losses.append(train_step.meter.read()["loss"])
    stats = flat(
        [torch.ones(1), *(each for name, each in train_step.weights().items() if ".running_" in name)]
    )
    return Outcome(torch.tensor(losses), flat(weights) - start, flat(averages) - start, stats, len(calls))


def trained(kind, world, precision="no", steps=STEPS, **options):
    with tiny_rig(kind, world, precision, **options) as rig:
        return train(rig, steps)


def gap(ours, reference):
    """The largest relative difference."""
    names = ("losses", "update", "averaged_update", "running_stats")
    pairs = [(getattr(ours, name), getattr(reference, name)) for name in names]
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def rounding(world, precision="no"):
    """What the same kernels may differ by. A GPU's add in an order that changes from run to run."""
    return 1e-6 if world.device.type == "cpu" else 1e-3 if precision == "no" else 5e-2
