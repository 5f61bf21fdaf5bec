"""Tiny runs of the real engine: in this process, on a set of ranks, or as a command."""

import contextlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
from safetensors.torch import load_file

from paceline.cli.flags import parse_train
from paceline.launch.supervisor import run_on_ranks
from paceline.training.run import train
from tests.policies.tiny import TINY

ROOT = Path(__file__).parents[2]
AUGMENT = "--dataset.image_transforms.enable=true"
NOISY_STATE = "--dataset.state_noise=0.5"
FSDP = "--parallelism.dp_shard=-1"


def flags(data, folder, *extra, kind="act"):
    policy = [f"--policy.{name}={json.dumps(value)}" for name, value in TINY[kind].items()]
    common = ["--steps=6", "--log_freq=1", "--num_workers=1", "--policy.device=cpu"]
    return [
        f"--dataset.root={data}",
        f"--output_dir={folder}",
        f"--policy.type={kind}",
        *policy,
        *common,
        *extra,
    ]


@contextlib.contextmanager
def narrow_resnet():
    """Four blocks of 16 channels, since exchanging 11 million gradients would be most of a test's time."""
    from paceline.policies.resnet.config import RESNETS, Architecture
    from paceline.policies.resnet.model import Block

    build = Block.__init__

    def build_narrow(self, channels_in, _width, *arguments, **keywords):
        build(self, channels_in, 16, *arguments, **keywords)

    shallow = Architecture((1, 1, 1, 1), bottleneck=False)
    with mock.patch.object(Block, "__init__", build_narrow), mock.patch.dict(RESNETS, resnet18=shallow):
        yield


def run(arguments, *contexts):
    """Train here. Each context is a function that gives a context manager, to observe or disturb the run."""
    with contextlib.ExitStack() as stack:
        for context in (narrow_resnet, *contexts):
            stack.enter_context(context())
        return train(parse_train(arguments))


def run_all(nproc, jobs):
    """Several runs on one set of real ranks, which saves starting Python for each. A job is `run`'s arguments."""
    run_on_ranks(partial(_run_each, jobs), nproc)


def _run_each(jobs):
    from paceline.distributed.world import join_world

    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    with join_world("cpu"):
        for job in jobs:
            run(*job)


@contextlib.contextmanager
def around_steps(before=None, after=None):
    """Call `before(train_step)` and `after(train_step)` around each real step."""
    from paceline.training.step import TrainStep

    step = TrainStep.run

    def wrapped(train_step, loader):
        if before:
            before(train_step)
        step(train_step, loader)
        if after:
            after(train_step)

    with mock.patch.object(TrainStep, "run", wrapped):
        yield


def stop_the_clock(monkeypatch):
    """The one that names default folders, in the last second of a day."""
    now = time.mktime((2030, 1, 1, 23, 59, 59, 0, 0, -1))
    stopped = SimpleNamespace(time=lambda: now, strftime=time.strftime, localtime=time.localtime)
    monkeypatch.setattr("paceline.launch.output_folder.time", stopped)


def metrics(folder):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def series(folder, name="loss"):
    """Step 0, which a fine-tune scores, has no training metrics."""
    return [row[name] for row in metrics(folder) if row["step"] or name in row]


def weights(folder, checkpoint="last", part="pretrained_model"):
    return load_file(Path(folder, "checkpoints", checkpoint, part, "model.safetensors"))


def saved_steps(folder):
    return sorted(int(path.name) for path in Path(folder).glob("checkpoints/*") if path.name.isdigit())


def distance(first, second):
    assert first.keys() == second.keys()
    return torch.cat([(first[key].double() - second[key].double()).flatten() for key in first]).norm().item()


def loss_gap(folder, reference):
    pairs = zip(series(folder), series(reference), strict=True)
    return max(abs(ours - theirs) / abs(theirs) for ours, theirs in pairs)


def update_gap(folder, reference, start, part="pretrained_model"):
    """How far two runs' updates from the weights `start` differ, as a share of the reference's."""
    return distance(weights(folder, part=part), weights(reference, part=part)) / distance(
        weights(reference, part=part), start
    )


def assert_identical(folder, reference):
    """Bit for bit: every tensor of the last checkpoint, and each logged step once, with its values."""
    files = sorted(Path(reference, "checkpoints/last").glob("*/*.safetensors"))
    assert len(files) >= 2
    for file in files:
        theirs, ours = load_file(file), load_file(Path(folder, file.relative_to(reference)))
        assert ours.keys() == theirs.keys()
        assert [key for key in theirs if not torch.equal(ours[key], theirs[key])] == []
    for name in ("step", "samples", "loss", "grad_norm", "lr"):
        assert series(folder, name) == series(reference, name)


class Command:
    """A real command line, with its whole tree of processes cleaned up afterwards."""

    def __init__(self, arguments, launcher=(sys.executable,), module="paceline", env=None):
        self._log = Path(
            next(word for word in reversed(arguments) if "--output_dir=" in word).partition("=")[2]
        )
        self._log = self._log.with_name(f"{self._log.name}.{time.monotonic_ns()}.txt")
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*map(str, launcher), "-m", module, "train", *arguments],
                cwd=ROOT,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        """Those that are still alive, of all that were ever seen."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants |= set(self.process.children(recursive=True))
        return [process for process in self._descendants if _alive(process)]

    def rank(self, number):
        return next(process for process in self.descendants() if process.environ().get("RANK") == str(number))

    def until(self, condition, timeout=180):
        def met():
            exited = self.process.poll() is not None
            assert condition() or not exited, self.output
            return condition()

        wait_until(met, timeout)

    def finish(self, timeout=240):
        self.descendants()
        wait_until(lambda: self.process.poll() is not None, timeout)
        return self.process.returncode


def complete(arguments, **options):
    """The exit code and the output of a command that runs to its end."""
    with Command(arguments, **options) as command:
        return command.finish(), command.output


def torchrun(*options):
    return (sys.executable, "-m", "torch.distributed.run", *options)


def wait_until(condition, timeout=60):
    # Counting polls, not seconds, stretches the limit on a busy machine.
    for _ in range(timeout * 200):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("timed out")


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
