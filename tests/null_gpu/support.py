"""Tiny runs of `paceline train` on the null GPU, with what each step asks of it."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from benchmarks.gpu.cases import TINY_FIELDS
from benchmarks.gpu.null_gpu import counting
from paceline.data.cache.resident_frames import ResidentFrames
from paceline.training.evaluator import Evaluator
from paceline.training.step import TrainStep
from tests.training.support import run

EAGER = ("--accelerator.cuda_graphs=false", "--accelerator.compile.enable=false")
GRAPHED = ("--accelerator.cuda_graphs=true", "--accelerator.compile.enable=false")
STEPS = 14


@dataclass
class Seen:
    steps: list[Counter] = field(default_factory=list)
    scorings: list[Counter] = field(default_factory=list)
    whole_run: Counter = field(default_factory=Counter)
    train_step: TrainStep | None = None


def flags(kind, data, vlm, folder, *extra):
    fields = TINY_FIELDS[kind] | {
        "act": {"pretrained_backbone_weights": None},
        "diffusion": {"pretrained_backbone_weights": None},
        "smolvla": {"vlm_model_name": vlm, "load_vlm_weights": False},
    }.get(kind, {"tokenizer_name": vlm})
    settings = [f"--policy.{name}={v if isinstance(v, str) else json.dumps(v)}" for name, v in fields.items()]
    places = [f"--dataset.root={data}", f"--dataset.cache_dir={folder}/cache", f"--output_dir={folder}/run"]
    common = [f"--steps={STEPS}", "--batch_size=4", "--num_workers=0"]
    return [f"--policy.type={kind}", *settings, *places, *common, *extra]


def observe(arguments, *contexts):
    seen, step, score, upload = Seen(), TrainStep.run, Evaluator.score, ResidentFrames.upload
    once = Counter()

    def counted_upload(*given):
        """Frames move to the GPU once in a run, and the host waits for that."""
        with counting() as asked:
            upload(*given)
        once.update(asked)

    def counted_step(train_step, loader):
        with counting() as asked:
            step(train_step, loader)
        seen.train_step = train_step
        seen.steps.append(asked - once)
        once.clear()

    def counted_score(*given):
        with counting() as asked:
            scores = score(*given)
        seen.scorings += [asked] * bool(scores)
        return scores

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(TrainStep, "run", counted_step))
        stack.enter_context(mock.patch.object(Evaluator, "score", counted_score))
        stack.enter_context(mock.patch.object(ResidentFrames, "upload", counted_upload))
        seen.whole_run = stack.enter_context(counting())
        run(arguments, *contexts)
    return seen


def faults(seen):
    """The first step may wait for cuDNN's autotuner. To record, torch waits at the start and for its generator."""
    later = enumerate(seen.steps[1:], 2)
    waiting = [number for number, asked in later if asked["syncs"] > 2 * bool(asked["recorded"])]
    return [f"step {number} waits" for number in waiting] + ["an illegal call"] * seen.whole_run["illegal"]
