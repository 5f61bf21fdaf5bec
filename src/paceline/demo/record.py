"""Scripted demonstrations of the built-in task."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.data.lerobot.writer import DatasetWriter
from paceline.envs.demo import FPS, IMAGE, Discs
from paceline.envs.interface import EpisodeStart
from paceline.features import ACTION, STATE, TASK


def record_demonstrations(root: Path, env: EnvConfig, seeds: Iterable[int]) -> Path:
    """Write a v3.0 video dataset with an episode for each seed."""
    simulator = Discs(env)
    names = {STATE: ["x", "y"], ACTION: ["x", "y"]}
    writer = DatasetWriter(root, FPS, names, episodes_per_file=1000)
    return writer.write(_demonstrate(simulator, seed) for seed in seeds)


def _demonstrate(simulator: Discs, seed: int) -> dict[str, Any]:
    instruction = simulator.reset(EpisodeStart(seed))
    frames, done = [], False
    while not done:
        action = simulator.expert_action()
        frames.append(simulator.observe([IMAGE, STATE]) | {ACTION: action})
        done = simulator.step(action).done
    return {
        IMAGE: np.stack([frame[IMAGE] for frame in frames]),
        **{key: np.array([frame[key] for frame in frames], np.float32) for key in (STATE, ACTION)},
        TASK: instruction,
    }
