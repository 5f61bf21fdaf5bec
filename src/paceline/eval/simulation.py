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

import numpy as np
import torch

from paceline.checkpoint.run_folder import rollouts_folder, write_json
from paceline.config.evaluation import EvalRunConfig
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.distributed.shared_work import ScoringAbandoned, Stopping, on_all_ranks
from paceline.distributed.world import World
from paceline.envs.interface import EpisodeStart
from paceline.envs.opengl import render_on
from paceline.envs.player import Episode
from paceline.envs.pool import Check
from paceline.envs.registry import simulator_class
from paceline.errors import UserError
from paceline.eval.journal import Journal, fingerprint
from paceline.eval.latency import executors
from paceline.eval.matching import compare_frame_rates, match_features, without_unused_inputs
from paceline.eval.results import eval_info, success_line, table_lines
from paceline.eval.rollout import Simulators
from paceline.eval.served import REMOTE
from paceline.formatting import counted
from paceline.inference.interface import Predictor
from paceline.inference.translation import Translator
from paceline.robot import Robot
from paceline.tracking.console import progress_bar

logger = logging.getLogger(__name__)

_LOGGED = (
    "pc_success",
    "pc_success_low",
    "pc_success_high",
    "avg_max_reward",
    "avg_sum_reward",
    "n_episodes",
)
_BESIDE_THE_EPISODES = ("policy", "compare", "eval", "seed", "nproc", "output_dir", "job_name")
"""Settings that leave an episode as it is, or that are told apart in another way."""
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
            self.policy_config, self._translator = self.fit(policy_config, robot)
            compare_frame_rates(robot, config.env, self.spec.fps)
            self._prompts = self.prompts(self.policy_config, tasks)
            self._mention_prompts(tasks)
            self._n_videos, self._films_failures = self._choose_videos()
            self.starts = self._plan_episodes()
            films = self._n_videos > 0 or self._films_failures
            self._simulators.rehearse(self._translator, self.starts[0], films)
        except BaseException:
            self.close()
            raise

    @property
    def breakdown(self) -> dict[str, str | int]:
        """The metrics of single suites and tasks, each with its suite's name or its task's place."""
        tasks = self._tasks if len(self._tasks) > 1 else []
        sizes = Counter(task.group for task in tasks)
        suites: dict[str, str | int] = {f"eval/pc_success/{suite}": str(suite) for suite in sizes}
        return suites | {
            f"eval/pc_success/{task.group}/{task.name}": place
            for place, task in enumerate(tasks)
            if sizes[task.group] > 1
        }

    def score(self, predictor: Predictor, step: int, run_dir: Path, stopping: Stopping) -> dict[str, float]:
        folder = rollouts_folder(run_dir, step)
        journal = self.journal(predictor, folder)
        info = self.play(predictor, folder, journal, stopping=stopping)
        journal.discard()
        if lines := table_lines(info):
            logger.info("\n".join([*lines, success_line(info["overall"])]))
        parts = dict(enumerate(info["per_task"])) | info["per_group"]
        scores = {f"eval/{name}": info["overall"][name] for name in _LOGGED}
        return scores | {name: parts[part]["pc_success"] for name, part in self.breakdown.items()}

    def journal(self, predictor: Predictor, folder: Path, earlier: Path | None = None) -> Journal:
        """That of this policy in this simulator. Whatever isn't known to leave an episode alone tells it apart."""
        config = encode(self._config)
        if isinstance(self._config, TrainConfig):
            config = {name: config[name] for name in ("env", "tf32")}
        settings = {name: value for name, value in config.items() if name not in _BESIDE_THE_EPISODES}
        settings |= {"limit": self._config.eval.max_episode_steps, "prompts": self._prompts}
        settings |= {"spec": self.spec, "reading": [self._translator.origins, self._translator.action]}
        with self._world.patient():
            return Journal(folder, self._world.from_main(partial(fingerprint, predictor, settings)), earlier)

    def play(
        self,
        predictor: Predictor,
        folder: Path,
        journal: Journal | None = None,
        show_progress: bool = False,
        stopping: Stopping = lambda: False,
    ) -> dict[str, Any]:
        """Write eval_info.json and the videos to `folder`, and return what the file holds."""
        world, limit = self._world, self._config.eval.max_episode_steps
        predictor = predictor.with_graphs(bool(self._config.accelerator.cuda_graphs))
        latency = self._config.latency if isinstance(self._config, EvalRunConfig) else None
        started = time.monotonic()
        # Each rank's, since machines may not share a disk.
        episodes = {each.start: each for each in chain(*world.gather(journal.read() if journal else []))}
        pending = [start for start in self.starts if start not in episodes]
        if (kept := len(self.starts) - len(pending)) > 0:
            logger.info("Resuming   %d of %d episodes are done", kept, len(self.starts))
        own = [
            Episode(
                start,
                self._video(folder, start) if start.number < self._n_videos else None,
                self._prompts[start.task],
                limit,
            )
            for start in pending[world.rank :: world.size]
        ]
        with progress_bar(0, len(own), show_progress and world.is_main, unit="episode") as advance:

            def on_finish(episode: Episode) -> None:
                if journal:
                    journal.add(episode)
                advance()

            work = partial(
                self._simulators.play, predictor, own, self._translator, on_finish, latency=latency
            )
            episodes |= {each.start: each for each in self._on_all_ranks(work, own, stopping)}
        ordered = [episodes[start] for start in self.starts]
        seconds = time.monotonic() - started
        self._film_the_rest(ordered, folder, stopping)
        for fault, count in Counter(episode.fault for episode in ordered if episode.fault).items():
            logger.warning("%d of %d episodes count as failures because %s.", count, len(ordered), fault)
        if all(episode.success is None for episode in ordered):
            logger.warning("The simulator never reports is_success, so only its rewards mean anything.")

        def write() -> dict[str, Any]:
            info = eval_info(ordered, self._tasks, seconds)
            write_json(folder / "eval_info.json", info)
            filmed = {episode.video for episode in ordered}
            for earlier in set(folder.glob("videos/**/eval_episode_*.mp4")) - filmed:
                earlier.unlink()
            return info

        return world.from_main(write)

    def fit(self, policy_config: PolicyConfig, robot: Robot) -> tuple[PolicyConfig, Translator]:
        """Refuses a policy that can't play here."""
        typed = {}  # a run's own map is part of its robot
        if isinstance(self._config, EvalRunConfig):
            typed = self._config.rename_map
            executors(policy_config, self._config.latency)
            policy_config = without_unused_inputs(policy_config, self.spec.features, robot, typed)
        return policy_config, match_features(policy_config, self._env, self.spec, robot, typed)

    def prompts(self, policy_config: PolicyConfig, trained: Sequence[str]) -> list[str]:
        """Each task's instruction, as the policy's data worded it. Refuses a policy for which that isn't known."""
        given: Sequence[str | None] = [task.instruction for task in self._tasks]
        if self._env.prompt is None and _may_read_task(policy_config, trained):
            given = simulator_class(self._env).instructions(self._tasks, trained)
        fallback = self._fallback_prompt(policy_config, trained)
        return [fallback if text is None else text for text in given]

    def close(self) -> None:
        self._simulators.close()

    def _on_all_ranks(
        self, work: Callable[[Check], list[Episode]], own: Sequence[Episode], stopping: Stopping
    ) -> list[Episode]:
        try:
            return [*chain(*on_all_ranks(self._world, work, stopping))]
        except ScoringAbandoned:
            self.close()  # first, since a simulator may still be filming
            for video in filter(None, (episode.video for episode in own)):
                video.unlink(missing_ok=True)
            raise

    def _film_the_rest(self, episodes: Sequence[Episode], folder: Path, stopping: Stopping) -> None:
        """Each task's first failure, and what was played before a stop."""
        failures = {each.start.task: each for each in reversed(episodes) if each.success is False}
        wanted = {
            each.start: each
            for each in episodes
            if each.video is None
            and (
                each.start.number < self._n_videos
                or (self._films_failures and failures.get(each.start.task) is each)
            )
        }
        if not wanted:
            return
        logger.info("Replaying  %s to film", counted(len(wanted), "episode"))
        for start, episode in wanted.items():
            episode.video = self._video(folder, start)
        own = [*wanted.values()][self._world.rank :: self._world.size]
        for replayed in self._on_all_ranks(partial(self._simulators.replay, own), own, stopping):
            episode = wanted[replayed.start]
            has_same_end = (replayed.success, len(replayed.rewards)) == (
                episode.success,
                len(episode.rewards),
            )
            if not (has_same_end and np.allclose(replayed.rewards, episode.rewards, equal_nan=True)):
                logger.warning("%s is left out: the same actions gave another episode.", episode.video)
                episode.video = None

    def _video(self, folder: Path, start: EpisodeStart) -> Path:
        task = self._tasks[start.task]
        videos = folder / "videos" / (f"{task.group}_{task.id}" if len(self._tasks) > 1 else "")
        return videos / f"eval_episode_{start.number}.mp4"

    def _plan_episodes(self) -> list[EpisodeStart]:
        in_training, count = isinstance(self._config, TrainConfig), self._config.eval.n_episodes
        first_seed = CHOOSING_SEED if in_training else self._config.seed
        for task in self._tasks if self._env.init_states or not in_training else ():
            if count > (task.start_states or count):
                raise UserError(
                    f"{task.name} has {task.start_states} start states, and --eval.n_episodes={count} would count "
                    "some twice. Lower it, or place the objects by the seed: --env.init_states=false."
                )
        return [
            EpisodeStart(first_seed + number, task, number, in_training)
            for task in range(len(self._tasks))
            for number in range(count)
        ]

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

    def _mention_prompts(self, trained: Sequence[str]) -> None:
        if not self.policy_config.reads_task or self._env.prompt is not None or self.spec.gives_prompts:
            return
        logger.info("Prompt     %r%s", self._prompts[0], ", and others" * (len({*self._prompts}) > 1))
        if trained and (unseen := [text for text in self._prompts if text not in trained]):
            count = counted(len(unseen), "instruction")
            logger.warning("The policy gets %s that its data didn't have, such as %r.", count, unseen[0])

    def _choose_videos(self) -> tuple[int, bool]:
        """How many first episodes of each task are filmed, and whether its first failure is."""
        asked, failures = self._config.eval.n_videos, self._config.eval.film_failures
        if self.spec.can_film:
            total = _VIDEOS_IN_TRAINING if isinstance(self._config, TrainConfig) else _VIDEOS_IN_EVAL
            count = total // len(self._tasks) if asked is None else asked
            return count, asked != 0 if failures is None else failures
        if asked or failures:
            remedy = "--eval.n_videos=0" if asked else "--eval.film_failures=false"
            raise UserError(f"{self._env.task or self._env.type} has no render mode rgb_array. Use {remedy}.")
        return 0, False


def _may_read_task(policy: PolicyConfig, trained: Sequence[str]) -> bool:
    """A user's own policy finds the instruction in its batch, and needn't say that it reads it."""
    is_users_own = not policy.builtin and policy.type != REMOTE
    return policy.reads_task or (is_users_own and bool(trained))
