"""Plays episodes in one simulator, a chunk of actions at a time, and renders only what will be looked at."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart, SimulatorSpec
from paceline.envs.registry import open_simulator
from paceline.envs.video import VideoWriter
from paceline.errors import UserError
from paceline.features import ACTION, TASK, Observation


@dataclass
class Episode:
    start: EpisodeStart
    video: Path | None = None
    prompt: str = ""
    """By default the task's. What `reset` returns replaces this, and --env.prompt replaces both."""
    max_steps: int | None = None
    rewards: list[float] = field(default_factory=list)
    success: bool | None = None
    """None if the simulator has no notion of success."""
    fault: str | None = None
    """Why the episode was abandoned, if it was."""
    actions: np.ndarray = field(default_factory=lambda: np.empty(0), compare=False, repr=False)
    """(T, A), as they were carried out, so that it can be filmed afterwards."""


class Player:
    """`start` and `advance` return the latest observations, oldest first, or else the finished episode."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._simulator = open_simulator(config)
        self._spec = self._simulator.spec
        fps = config.fps or self._spec.video_fps or self._spec.fps or 30
        self._videos = VideoWriter(fps / self._spec.video_stride)

    def describe(self) -> SimulatorSpec:
        return self._spec

    def rehearse(self, start: EpisodeStart, keys: list[str], film: bool) -> None:
        """Do once what every episode will, so that a simulator that can't is refused before training."""
        remedy = "Check --env.task and --env.kwargs."
        try:
            self._simulator.reset(start)
            self._simulator.observe(keys)
            if film:
                remedy = "Mend that, or do without videos: --eval.n_videos=0."
                self._simulator.film()
        except Exception as error:
            name, cause = self._spec.tasks[start.task].name, f"{type(error).__name__}: {error}"
            raise UserError(f"The simulator {name} fails. {cause}\n{remedy}") from error

    def start(self, episode: Episode, keys: list[str], depth: int) -> tuple[str, list[Observation]]:
        """Return the prompt too. The policy reads the features `keys` of the last `depth` frames."""
        task = self._spec.tasks[episode.start.task]
        own_prompt = self._simulator.reset(episode.start)
        prompts = (self._config.prompt, own_prompt, episode.prompt or task.instruction or "")
        episode.prompt = next(prompt for prompt in prompts if prompt is not None)
        limit = self._config.episode_length or task.episode_length
        self._length = min(limit, episode.max_steps or limit)
        self._episode, self._keys, self._depth = episode, keys, depth
        self._chunks: list[np.ndarray] = []
        self._history = deque([self._simulator.observe(keys)] * depth, maxlen=depth)
        self._film()
        return episode.prompt, list(self._history)

    def advance(self, actions: np.ndarray) -> list[Observation] | Episode:
        episode = self._episode
        self._chunks.append(actions)
        is_last = len(episode.rewards) + len(actions) >= self._length
        for remaining, action in zip(reversed(range(len(actions))), actions, strict=True):
            if not np.isfinite(action).all():
                episode.rewards.append(0.0)
                episode.success, episode.fault = False, "the policy's action wasn't finite"
                return self._end()
            reward, done, success = self._simulator.step(action)
            episode.rewards.append(reward)
            if success is not None:
                episode.success = episode.success or success
            is_over = done or len(episode.rewards) == self._length
            if is_over or len(episode.rewards) % self._spec.video_stride == 0:
                self._film()
            if is_over:
                return self._end()
            if remaining < self._depth and not is_last:
                self._history.append(self._simulator.observe(self._keys))
        return list(self._history)

    def demonstrate(self, start: EpisodeStart, keys: list[str], noise: float) -> dict[str, Any] | None:
        """The expert's episode as a dataset's columns, or None if it failed.

        `noise` disturbs what is carried out and not what is recorded, so that the data shows how to recover.
        """
        random = np.random.default_rng([start.seed, start.task])
        prompt, frames, actions = *self.start(Episode(start), keys, depth=1), []
        while True:
            actions.append(action := np.asarray(self._simulator.expert_action(), np.float32))
            result = self.advance(random.normal(action, noise)[None].astype(np.float32))
            if isinstance(result, Episode):
                break
            frames += result
        if result.success is False:
            return None
        columns = {key: np.stack([frame[key] for frame in frames]) for key in keys}
        columns = {
            key: each if each.dtype == np.uint8 else each.astype(np.float32) for key, each in columns.items()
        }
        return columns | {ACTION: np.stack(actions), TASK: prompt or self._spec.tasks[start.task].name}

    def flush(self) -> None:
        """Wait for the videos."""
        self._videos.flush()

    def close(self) -> None:
        self._videos.close()
        self._simulator.close()

    def _film(self) -> None:
        if self._episode.video is not None:
            self._videos.add(self._episode.video, self._simulator.film())

    def _end(self) -> Episode:
        self._episode.actions = np.concatenate(self._chunks)[: len(self._episode.rewards)]
        if self._episode.video is not None:
            self._videos.end_video()
        return self._episode
