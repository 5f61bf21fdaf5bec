"""A simulator's scripted expert, recorded as a LeRobot dataset."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.config.evaluation import EnvConfig
from paceline.data.lerobot.writer import DatasetWriter
from paceline.envs.interface import EpisodeStart, Simulator, SimulatorSpec
from paceline.envs.pool import Call, LocalPool, ProcessPool
from paceline.envs.registry import simulator_class
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, FeatureType

logger = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 30


def record_demonstrations(
    root: Path, env: EnvConfig, seeds: range, *, noise: float = 0.0, processes: int = 1
) -> Path:
    """Write an episode of each task for each seed. The seeds that follow replace those where the expert fails."""
    simulator = simulator_class(env)
    if simulator.expert_action is Simulator.expert_action:
        raise UserError(f"--env.type={env.type} has no scripted expert. Use metaworld or demo.")
    if root.exists() and (root.is_file() or any(root.iterdir())):
        raise UserError(f"{root} isn't empty. Write the dataset to a new folder.")
    processes = 1 if simulator.in_process else min(processes, len(seeds))
    pool = LocalPool(env) if simulator.in_process else ProcessPool(env, processes)
    with contextlib.closing(pool), _draft_of(root) as draft:
        (spec,) = pool.run([Call(0, "describe")])
        keys = _recorded(spec, env)

        def attempts(task: int) -> Iterator[dict[str, Any] | None]:
            for first in itertools.count(0, processes):
                starts = [EpisodeStart(seeds[0] + n, task, n, True) for n in range(first, first + processes)]
                yield from pool.run([Call(i, "demonstrate", (s, keys, noise)) for i, s in enumerate(starts)])

        episodes = (
            episode
            for place, task in enumerate(spec.tasks)
            for episode in _successes(task.name, attempts(place), len(seeds))
        )
        DatasetWriter(draft, round(spec.fps or 30), spec.joints, episodes_per_file=1000).write(episodes)
    return root


def _recorded(spec: SimulatorSpec, env: EnvConfig) -> list[str]:
    """A policy reads all that its data has, and with the world's state at hand it wouldn't look at a camera."""
    has_camera = any(feature.type is FeatureType.VISUAL for feature in spec.features.values())
    return [
        key for key in spec.features if key != ACTION and (env.obs_type or not has_camera or key != ENV_STATE)
    ]


def _successes(name: str, attempts: Iterator[dict[str, Any] | None], wanted: int) -> Iterator[dict[str, Any]]:
    failures = 0
    for _ in range(wanted):
        for episode in itertools.islice(attempts, _MOST_FAILURES_IN_A_ROW):
            if episode is not None:
                yield episode
                break
            failures += 1
        else:
            raise UserError(
                f"The expert of {name} has failed {_MOST_FAILURES_IN_A_ROW} times in a row. "
                "Lower --noise, raise --env.episode_length, or leave the task out."
            )
    logger.info("%s: the expert succeeded in %d of %d episodes.", name, wanted, wanted + failures)


@contextlib.contextmanager
def _draft_of(root: Path) -> Iterator[Path]:
    """A folder that becomes `root` once it is complete, so that a stopped command can be repeated."""
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{root.name}.", dir=root.resolve().parent)
    except OSError as error:
        raise UserError(f"Can't write to {root}: {error.strerror}. Choose another folder.") from error
    with scratch as folder:
        yield (draft := Path(folder, "dataset"))
        draft.rename(root.resolve())
