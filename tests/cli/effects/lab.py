"""Real commands on tiny data, each run once, and what can be seen of a run from outside."""

import contextlib
import io
import json
import pkgutil
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # before the spies, which it would take for torch's own functions
from safetensors.torch import load_file

import paceline
from paceline.cli.main import main
from tests.policies.tiny import TINY
from tests.policies.vla.tiny import TASKS, VLAS, tiny_fields
from tests.training.support import metrics, saved_steps, weights

CHANGES = object()
STILL = "--use_policy_training_preset=false --optimizer.type=sgd --optimizer.lr=0 --steps=1"
# For flags that change the speed or the memory, and nothing in a result.
WATCHED = {
    "recompute": "torch.utils.checkpoint.checkpoint",
    "compile": "torch.compile",
    "prefetch": "paceline.training.batch_loader.prefetch",
    "simulator": "paceline.envs.player.open_simulator",
}


@dataclass(frozen=True)
class Effect:
    """With `flags` added to the command `base`, what is seen is `expected`. Without them it is not."""

    base: str
    flags: str
    see: Callable[["Run"], Any]
    expected: Any = CHANGES
    slow: bool = False

    @property
    def names(self):
        return [word[2:].partition("=")[0] for word in shlex.split(self.flags)]


def table(base, *rows):
    return [Effect(base, *row) for row in rows]


def slowly(effects):
    return [replace(effect, slow=True) for effect in effects]


def new(kind, data):
    """One step of a new policy."""
    fields = tiny_fields(kind, "./vlm") if kind in VLAS else TINY[kind]
    own = " ".join(shlex.quote(f"--policy.{name}={_typed(value)}") for name, value in fields.items())
    return f"train --policy.type={kind} {own} {on(data)}"


def on(data):
    return f"--dataset.root={data} --steps=1 --log_freq=1 --num_workers=0 --policy.device=cpu"


def _typed(value):
    return value if isinstance(value, str) else json.dumps(value)


def _spy(target):
    # Compiling takes many seconds. tests/distributed/test_layouts.py does it.
    real = (lambda function, **_: function) if target == "torch.compile" else pkgutil.resolve_name(target)
    return mock.patch(target, wraps=real)


class Lab:
    """Commands run in `root`, where the data is. `a && b` runs both with one --output_dir, `{out}`."""

    def __init__(self, root, hub):
        self.root, self.hub, self._runs = root, hub, {}

    def run(self, line):
        if line not in self._runs:
            self._runs[line] = self._execute(line)
        return self._runs[line]

    def _execute(self, line):
        run = Run(self, line, self.root / "runs" / str(len(list(self.root.glob("runs/*")))) / "out")
        run.folder.parent.mkdir(parents=True)
        asked, output = len(self.hub.requests), io.StringIO()
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.chdir(self.root))
            stack.enter_context(contextlib.redirect_stdout(output))
            stack.enter_context(contextlib.redirect_stderr(output))
            spies = {name: stack.enter_context(_spy(target)) for name, target in WATCHED.items()}
            for command in line.split(" && "):
                name, *flags = shlex.split(command.replace("{out}", str(run.folder)))
                try:
                    main([name, f"--output_dir={run.folder}", *flags])
                except SystemExit as exit:
                    run.code = exit.code
        run.output, run.requests = output.getvalue(), self.hub.requests[asked:]
        run.calls = {name: [call.kwargs for call in spy.call_args_list] for name, spy in spies.items()}
        run.tf32 = torch.backends.cuda.matmul.allow_tf32
        return run


@dataclass
class Run:
    lab: Lab
    line: str
    folder: Path
    code: int = 0
    output: str = ""
    requests: list = field(default_factory=list)
    tf32: bool = False
    calls: dict = field(default_factory=dict)

    @cached_property
    def rows(self):
        assert self.code == 0, self.output
        return metrics(self.folder)

    @cached_property
    def weights(self):
        assert self.code == 0, self.output
        return weights(self.folder)

    @cached_property
    def start(self):
        """The first weights: those that the same policy keeps at a rate of 0."""
        tuning = ("--optimizer.", "--scheduler.", "--policy.optimizer_", "--policy.scheduler_", "--ema.")
        tuning += ("--steps=", "--use_policy_", "--policy.train_", "--policy.freeze_", "--peft.")
        kept = [word for word in shlex.split(self.line) if not word.startswith(tuning)]
        return self.lab.run(f"{shlex.join(kept)} {STILL}").weights

    def update(self, part="", but="\0", of=None):
        """How the weights whose names have `part`, and lack `but`, have changed, in one vector."""
        end = of or self.weights
        names = [name for name in end if part in name and but not in name and end[name].is_floating_point()]
        return torch.cat([(end[name].double() - self.start[name].double()).flatten() for name in names])

    def json(self, name):
        assert self.code == 0, self.output
        return json.loads((self.folder / name).read_text())


def code(run):
    return run.code


def said(text):
    return lambda run: text in run.output


def logged(name):
    return lambda run: [row[name] for row in run.rows if name in row]


def steps_with(name):
    return lambda run: [row["step"] for row in run.rows if name in row]


loss, rates = logged("loss"), logged("lr")


def saved(run):
    assert run.code == 0, run.output
    return saved_steps(run.folder)


def files(pattern):
    return lambda run: len(list(run.folder.glob(pattern)))


def shape(ending):
    """Of the first saved tensor whose name ends so."""
    return lambda run: next(
        (tuple(w.shape) for name, w in run.weights.items() if name.endswith(ending)), None
    )


def has(part):
    return lambda run: any(part in name for name in run.weights)


def trains(part):
    return lambda run: bool(run.update(part).any())


def stride(part="", but="\0"):
    """The typical change of a weight. In Adam's first step that is the rate."""

    def see(run):
        sizes = run.update(part, but).abs()
        return float(sizes[sizes > 0].median())

    return see


def distance(run):
    return float(run.update().norm())


def shrinkage(run):
    """The share that the weights which trained have lost."""
    start = torch.cat([run.start[name].double().flatten() for name in run.weights])
    update = run.update()
    return float(-(update @ start) / start[update != 0].square().sum())


def statistic(name):
    def see(run):
        assert run.code == 0, run.output
        (file,) = run.folder.glob("checkpoints/last/pretrained_model/*preprocessor*normalizer*.safetensors")
        return load_file(file)[name].flatten().tolist()

    return see


def actions(run):
    """What the saved policy does, over more frames than a chunk serves."""
    assert run.code == 0, run.output
    with contextlib.chdir(run.lab.root):
        agent, rng = paceline.load_policy(run.folder), np.random.default_rng(0)
    config = agent.config

    def observe(key, shape):
        is_camera = key in config.cameras
        return (
            rng.integers(256, size=(*shape[1:], 3), dtype=np.uint8) if is_camera else rng.normal(size=shape)
        )

    frames = [
        {key: observe(key, each.shape) for key, each in config.input_features.items()} for _ in range(5)
    ]
    return [agent.act(frame | {"task": TASKS[0]}).tolist() for frame in frames]
