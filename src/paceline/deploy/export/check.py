"""Runs an exported file beside its checkpoint, on the same observations and noise."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from paceline.deploy.export.graph import WholePolicy
from paceline.features import ACTION
from paceline.inference.interface import Predictor, Situation
from paceline.rng import draw

TOLERANCE = 1e-4
"""In normalized units."""
_CASES = 3


@dataclass(frozen=True)
class Case:
    inputs: dict[str, np.ndarray]
    actions: np.ndarray
    """What the checkpoint predicts, by the path that `Agent` takes."""


def make_cases(whole: WholePolicy, predictor: Predictor, task: str) -> list[Case]:
    cases = []
    for seed in range(_CASES):
        random = np.random.default_rng(seed)
        frames = [_observation(whole, random) for _ in range(whole.frames)]
        situation = Situation([whole.translator.observation(frame) for frame in frames], task, seed, step=0)
        with predictor.evaluating():
            (chunk,) = predictor.chunks([situation])
        inputs: dict[str, np.ndarray] = {
            name: np.array([frame[name] for frame in frames], dtype).reshape(shape)
            for name, (dtype, shape) in whole.inputs.items()
        }
        noise = draw(whole.policy.predict_draws(), seed=seed, step=0, first=0, count=1)
        inputs |= {name: values[0].numpy() for name, values in noise.items()}
        cases.append(Case(inputs, whole.translator.actions(chunk)))
    return cases


def _observation(whole: WholePolicy, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Random pictures, and vectors within the range that training saw."""
    observation: dict[str, np.ndarray] = {}
    for key, origin in whole.translator.origins.items():
        shapes = {name: whole.inputs[name][1][whole.frames > 1 :] for name in origin.columns}
        if key in whole.config.cameras:
            observation |= {
                name: random.integers(256, size=shape, dtype=np.uint8) for name, shape in shapes.items()
            }
            continue
        normalized = random.uniform(-1, 1, whole.config.input_features[key].shape).astype(np.float32)
        values = whole.processor.unnormalize(key, torch.from_numpy(normalized)).numpy().ravel()
        values = values[origin.places] if origin.places else values
        parts = np.split(values, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1])
        observation |= {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    return observation


def compare(path: Path, whole: WholePolicy, cases: list[Case]) -> tuple[float, float]:
    """The largest difference in normalized units, and the median seconds for a chunk."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    # The graph leaves out what the policy never reads.
    names = [each.name for each in session.get_inputs()]
    zero, one = (
        whole.processor.unnormalize(ACTION, torch.full((whole.config.action_dim,), x)) for x in (0.0, 1.0)
    )
    unit = whole.translator.actions((one - zero).numpy())
    gaps, seconds = [], []
    for case in cases:
        start = time.perf_counter()
        (actions,) = session.run(None, {name: case.inputs[name] for name in names})
        seconds.append(time.perf_counter() - start)
        expected = case.actions[: len(actions)]
        # A joint that hardly moves has a unit that float32 can't resolve at its position.
        gap = (abs(actions - expected) - np.spacing(abs(expected))).clip(0)
        gaps.append(np.max(gap / unit.clip(np.finfo(np.float32).tiny)))
    return float(np.max(gaps)), statistics.median(seconds)
