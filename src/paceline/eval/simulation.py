"""Rollouts, split over the ranks. Every rank gets the same scores, and rank 0 writes them."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.run_folder import rollouts_folder, write_json
from paceline.config.evaluation import EvalRunConfig
from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.distributed.shared_work import ScoringAbandoned, Stopping, on_all_ranks
from paceline.distributed.world import World
from paceline.envs.interface import EpisodeStart
from paceline.envs.opengl import render_on
from paceline.envs.player import Episode
from paceline.errors import UserError
from paceline.eval.matching import compare_frame_rates, match_features, without_unused_inputs
from paceline.eval.results import eval_info
from paceline.eval.rollout import Simulators
from paceline.inference.interface import Predictor
from paceline.robot import Robot

logger = logging.getLogger(__name__)

_LOGGED = (
    "pc_success",
    "pc_success_low",
    "pc_success_high",
    "avg_max_reward",
    "avg_sum_reward",
    "n_episodes",
)
_VIDEOS_IN_TRAINING, _VIDEOS_IN_EVAL = 4, 10
CHOOSING_SEED = 1_000_000_000
"""Training's first episode. It is the same for every run, and far from those that `paceline eval` reports."""


class Simulation:
    def __init__(
        self,
        config: TrainConfig | EvalRunConfig,
        world: World,
        policy_config: PolicyConfig,
        tasks: Sequence[str] = (),
        robot: Robot = Robot(),  # noqa: B008 (it is frozen)
    ) -> None:
        """`tasks` are the instructions in the training data."""
        assert config.env is not None
        self._config, self._env, self._world = config, config.env, world
        if world.device.type == "cuda":
            render_on(str(torch.cuda.get_device_properties(world.device).uuid), world.device.index)
        one_at_a_time = policy_config.capabilities.keeps_episode_state
        settings = replace(config.eval, batch_size=1) if one_at_a_time else config.eval
        self._simulators = Simulators(config.env, settings, world.cores, world.size)
        self.spec = self._simulators.spec
        self._tasks = [
            task._replace(group=task.group or config.env.type, id=place if task.id is None else task.id)
            for place, task in enumerate(self.spec.tasks)
        ]
        try:
            # A run's own map is part of its robot.
            first_seed, typed = CHOOSING_SEED, {}
            if isinstance(config, EvalRunConfig):
                first_seed, typed = config.seed, config.rename_map
                policy_config = without_unused_inputs(policy_config, self.spec.features, robot, typed)
            self._translator = match_features(policy_config, config.env, self.spec, robot, typed)
            compare_frame_rates(robot, config.env, self.spec.fps)
            self.policy_config = policy_config
            self._prompt = self._fallback_prompt(policy_config, tasks)
            self._n_videos = self._count_videos()
            self.starts = [
                EpisodeStart(first_seed + number, task, number, isinstance(config, TrainConfig))
                for task in range(len(self._tasks))
                for number in range(config.eval.n_episodes)
            ]
            self._simulators.rehearse(self._translator, self.starts[0], self._n_videos > 0)
        except BaseException:
            self.close()
            raise

    def score(self, predictor: Predictor, step: int, run_dir: Path, stopping: Stopping) -> dict[str, float]:
        overall = self.play(predictor, rollouts_folder(run_dir, step), stopping=stopping)["overall"]
        return {f"eval/{name}": overall[name] for name in _LOGGED}

    def play(
        self,
        predictor: Predictor,
        folder: Path,
        on_finish: Callable[[], None] = lambda: None,
        stopping: Stopping = lambda: False,
    ) -> dict[str, Any]:
        """Write eval_info.json and the videos to `folder`, and return what the file holds."""
        predictor = predictor.with_graphs(self._config.accelerator.cuda_graphs)
        started = time.monotonic()
        own = [
            Episode(start, self._video(folder, start), self._prompt, self._config.eval.max_episode_steps)
            for start in self.starts[self._world.rank :: self._world.size]
        ]
        work = partial(self._simulators.play, predictor, own, self._translator, on_finish)
        try:
            shares = on_all_ranks(self._world, work, stopping)
        except ScoringAbandoned:
            self.close()  # first, since a simulator may still be filming
            for video in filter(None, (episode.video for episode in own)):
                video.unlink(missing_ok=True)
            raise
        episodes = sorted(chain(*shares), key=lambda episode: (episode.start.task, episode.start.number))
        for fault, count in Counter(episode.fault for episode in episodes if episode.fault).items():
            logger.warning("%d of %d episodes count as failures because %s.", count, len(episodes), fault)
        if all(episode.success is None for episode in episodes):
            logger.warning("The simulator never reports is_success, so only its rewards mean anything.")

        def write() -> dict[str, Any]:
            info = eval_info(episodes, self._tasks, time.monotonic() - started)
            write_json(folder / "eval_info.json", info)
            filmed = {episode.video for episode in episodes}
            for earlier in set(folder.glob("videos/**/eval_episode_*.mp4")) - filmed:
                earlier.unlink()
            return info

        return self._world.from_main(write)

    def close(self) -> None:
        self._simulators.close()

    def _video(self, folder: Path, start: EpisodeStart) -> Path | None:
        task = self._tasks[start.task]
        videos = folder / "videos" / (f"{task.group}_{task.id}" if len(self._tasks) > 1 else "")
        return videos / f"eval_episode_{start.number}.mp4" if start.number < self._n_videos else None

    def _fallback_prompt(self, policy_config: PolicyConfig, tasks: Sequence[str]) -> str:
        if len(tasks) == 1:
            return tasks[0]
        usual = self.spec.usual_prompt
        if usual is not None and (not tasks or usual in tasks):
            return usual
        has_own = self.spec.gives_prompts or all(task.instruction for task in self._tasks)
        if policy_config.reads_task and self._env.prompt is None and not has_own:
            example = f", such as {tasks[0]!r}" if tasks else ""
            raise UserError(
                f"The policy reads an instruction, and --env.type={self._env.type} gives none. Pass "
                f"--env.prompt with the text that it was trained on{example}."
            )
        return ""

    def _count_videos(self) -> int:
        asked = self._config.eval.n_videos
        if self.spec.can_film:
            default = _VIDEOS_IN_TRAINING if isinstance(self._config, TrainConfig) else _VIDEOS_IN_EVAL
            return default if asked is None else asked
        if asked:
            raise UserError(
                f"{self._env.task or self._env.type} has no render mode rgb_array. Use --eval.n_videos=0."
            )
        return 0
