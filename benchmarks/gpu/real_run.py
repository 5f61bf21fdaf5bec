"""A case as a user runs it: `paceline train` on a dataset of videos, with no flag for speed."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import paceline
from benchmarks.gpu.cases import EPOCH_STEPS, Case
from benchmarks.gpu.synthetic import TASKS
from paceline.cli.flags import parse_train
from paceline.data.lerobot.writer import DatasetWriter
from paceline.features import ACTION, STATE, TASK

WARM_UP_STEPS = 40
"""An epoch fills the caches. Then the batches that were loaded ahead pass, and a graph is recorded."""


class _Enough(Exception):
    pass


def write_videos(case: Case, root: Path) -> Path:
    if not root.exists():
        rng, length = np.random.default_rng(0), max(16, EPOCH_STEPS * case.batch // len(TASKS))

        def episode(task: str) -> dict[str, Any]:
            colours = rng.integers(256, size=(case.cameras, length, 1, 1, 3), dtype=np.uint8)
            videos = np.broadcast_to(colours, (case.cameras, length, *case.image, 3))
            vectors = {
                key: rng.normal(size=(length, case.joints)).astype(np.float32) for key in (STATE, ACTION)
            }
            return (
                {f"observation.images.camera{n}": video for n, video in enumerate(videos)}
                | vectors
                | {TASK: task}
            )

        DatasetWriter(root, fps=30).write(map(episode, TASKS))
    return root


def train_flags(case: Case, scratch: Path) -> list[str]:
    fields = {name: v if isinstance(v, str) else json.dumps(v) for name, v in case.fields(scratch).items()}
    return [
        f"--policy.type={case.kind}",
        *(f"--policy.{name}={value}" for name, value in fields.items()),
        f"--dataset.root={write_videos(case, scratch / f'{case.kind}_data')}",
        f"--batch_size={case.batch}",
    ]


def run_for(
    case: Case, scratch: Path, steps: int, on_step: Callable[[int], None], *flags: str
) -> dict[str, Any]:
    """Leaves a run of the default length `steps` after its warm-up. `on_step` gets 0 to `steps`.

    Returns the metrics of the warm-up, and the layout from the banner.
    """
    folder, logged = scratch / f"run{len(list(scratch.glob('run*')))}", {}

    class Watcher(paceline.Callback):
        def on_log(self, run: paceline.RunState, metrics: dict[str, float]) -> None:
            logged.update(logged or metrics)

        def on_step(self, run: paceline.RunState) -> None:
            if (since := run.step - WARM_UP_STEPS - 1) >= 0:
                on_step(since)
            if since == steps:
                raise _Enough

    config = parse_train(
        [*train_flags(case, scratch), f"--output_dir={folder}", f"--log_freq={WARM_UP_STEPS}", *flags]
    )
    if torch.cuda.is_available() and config.policy.device != "cpu":
        config.policy.__class__ = _built_on_the_gpu(type(config.policy))
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(scratch)), contextlib.suppress(_Enough):
        paceline.train(config, callbacks=[Watcher()])
    (layout,) = re.findall(r"layout +(.*)", (folder / "logs/rank0.log").read_text())
    return logged | {"layout": layout}


def _built_on_the_gpu(config_class: type) -> type:
    """A host would take most of a minute to draw pi0's weights, and once more for each of auto's trials."""

    def build(config: Any) -> Any:
        with torch.device("meta" if torch.get_default_device().type == "meta" else "cuda"):
            return config_class.build(config)

    return type(config_class.__name__, (config_class,), {"builtin": True, "build": build})
