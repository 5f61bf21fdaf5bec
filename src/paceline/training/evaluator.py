"""Scoring the policy during training, and which step has scored best."""

import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.checksums import verify_processors, verify_weights
from paceline.checkpoint.folder import CheckpointFolder
from paceline.checkpoint.run_folder import CHECKPOINTS, write_json
from paceline.checkpoint.scoreboard import SCOREBOARD, Scoreboard
from paceline.checkpoint.state import scored_folder, scored_weights
from paceline.compat.pretrained import read_pretrained
from paceline.config.evaluation import EnvConfig
from paceline.config.fields.schema import own_settings
from paceline.config.optimizer import EmaConfig
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.data.interface import Dataset
from paceline.distributed.shards import fill
from paceline.distributed.shared_work import Stopping
from paceline.distributed.world import World
from paceline.envs.interface import SUITE_SETTINGS
from paceline.errors import UserError
from paceline.eval.simulation import Simulation
from paceline.eval.validation import Validation
from paceline.features import ACTION
from paceline.inference.interface import Autocast, Predictor
from paceline.inference.loading import CANNOT_ACT, make_predictor
from paceline.policies.build import build_policy
from paceline.policies.processor import Processor
from paceline.training.plan import Plan, Progress
from paceline.training.setup.lora import merged
from paceline.training.setup.model import whole_copy
from paceline.training.setup.starting_point import Resume
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)

_ROLLOUT_METRICS = ("pc_success", "pc_success_low", "avg_max_reward", "avg_sum_reward")


class Evaluator:
    def __init__(
        self,
        config: TrainConfig,
        dataset: Dataset,
        folder: Path,
        autocast: Autocast,
        world: World,
        stack: contextlib.ExitStack,
    ) -> None:
        self._config, self._folder, self._autocast, self._world = config, folder, autocast, world
        self._simulation: Simulation | None = None
        self._validation: Validation | None = None
        self._graphed: Predictor | None = None
        self._metrics: list[str] = []
        simulates = config.env is not None and config.env_eval_freq > 0
        predicts = (simulates or dataset.held_out is not None) and _predicts(config.policy)
        if simulates:
            if not (predicts or config.policy.implementation.predictor):
                raise UserError(f"{CANNOT_ACT} Or train without a simulator.")
            self._simulation = Simulation(config, world, config.policy, dataset.tasks, dataset.robot)
            stack.callback(self._simulation.close)
            self._metrics += [f"eval/{name}" for name in _ROLLOUT_METRICS]
            self._metrics += self._simulation.breakdown
        if dataset.held_out is not None:
            self._validation = Validation(config, world, config.policy, dataset)
            stack.callback(self._validation.close)
            joints = [f"val/action_error/{joint}" for joint in dataset.names(ACTION)]
            self._metrics += ["val/action_error", "val/loss", *joints] if predicts else ["val/loss"]
        self._check_flags()
        self.metric = config.validation.best_metric or next(iter(self._metrics), "")
        self.board = Scoreboard(self.metric, self._measure())
        self.counts_start = config.policy.pretrained_path is not None
        """Whether step 0 can be the best. A random policy shouldn't win by a tie at 0%."""

    @property
    def out_of_patience(self) -> bool:
        return self.board.exhausts(self._config.validation.patience)

    @property
    def simulated_names(self) -> set[str]:
        """What --rename_map may name besides the data's features."""
        if self._simulation is not None:
            return set(self._simulation.spec.features)
        return set(self._config.rename_map) if self._config.env else set()  # it is for `paceline eval`

    def due(self, plan: Plan, at: Progress) -> list[Simulation | Validation]:
        scorers = ((self._validation, plan.validates(at)), (self._simulation, plan.simulates(at)))
        return [scorer for scorer, is_due in scorers if scorer is not None and is_due]

    def score(self, train_step: TrainStep, processor: Processor, stopping: Stopping) -> dict[str, float]:
        scores: dict[str, float] = {}
        if scorers := self.due(train_step.plan, train_step.progress):
            weights = train_step.weights(averaged=self._config.ema.use_for_eval)
            predict_with = self._recorded_once if train_step.layout.graphs else self._predictor
            predictor = predict_with(merged(weights, self._config.peft), processor)
            for scorer in scorers:
                scores |= scorer.score(predictor, train_step.progress.step, self._folder, stopping)
        return scores

    def observe(self, metrics: Mapping[str, Any]) -> bool:
        """Put a logged step on record, if it has a score. True if it is the best so far."""
        if self.metric not in metrics or (metrics["step"] == 0 and not self.counts_start):
            return False
        improved = self.board.add(metrics)
        self._record()
        return improved

    def take_over(self, earlier: Scoreboard, resume: Resume, processor: Callable[[], Processor]) -> None:
        """Go on from the scores up to the resume. If they were measured otherwise, the best is scored again."""
        alike = (earlier.metric, earlier.measure) == (self.metric, self.board.measure) and not resume.changed
        if alike or not self.metric:
            self.board = earlier
        else:
            self.board.since = resume.saved.step
            self.board.kept = sorted({*earlier.kept, *([earlier.best["step"]] if earlier.best else [])})
            if self.board.kept:
                logger.info(
                    "The earlier scores may have been measured otherwise, so the best checkpoint and the newest "
                    "are scored again, and the patience starts anew."
                )
                ready = processor().to(self._world.device)
                for contender in sorted({*self.board.kept, resume.saved.step}):
                    self._score_again(contender, ready)
        if self.metric or self.board.kept:
            self._record()

    def _score_again(self, step: int, processor: Processor) -> None:
        config, world = self._config, self._world
        checkpoint = CheckpointFolder(self._folder / CHECKPOINTS).path(step)
        stored = world.from_main(partial(_sound_weights, checkpoint, config.ema))
        if stored is None:
            return
        with world.patient():
            outline = build_policy(config.policy, meta=config.policy.large)
            source = read_pretrained(stored).weights(outline) if world.is_main else None
        weights: dict[str, Tensor] = {
            name: torch.empty_like(value, device=world.device) for name, value in outline.state_dict().items()
        }
        fill(world, weights, source)
        predictor = self._predictor(weights, processor)
        scorer = self._simulation if self.metric.startswith("eval/") else self._validation
        assert scorer is not None
        scores = scorer.score(predictor, step, self._folder / "rescored", lambda: False)
        self.board.add({"step": step, **scores})
        logger.info("step %d  %s %.4g", step, self.metric, scores[self.metric])

    def _predictor(self, weights: Mapping[str, Tensor], processor: Processor) -> Predictor:
        policy = whole_copy(self._config.policy, weights, self._world)
        return make_predictor(policy, processor, self._world.device, self._autocast)

    @torch.no_grad()
    def _recorded_once(self, weights: Mapping[str, Tensor], processor: Processor) -> Predictor:
        """One predictor for the whole run. It shares the run's weights, but for those with adapters merged in."""
        if self._graphed is None:
            self._graphed = self._predictor(weights, processor).with_graphs(True)
        for name, held in self._graphed.policy.state_dict().items():
            if held.data_ptr() != weights[name].data_ptr():
                held.copy_(weights[name])
        return self._graphed

    def _record(self) -> None:
        self._world.from_main(partial(write_json, self._folder / SCOREBOARD, asdict(self.board)))

    def _measure(self) -> dict[str, Any]:
        """All that a score depends on and that a resume may change without --allow_changes."""
        config, weights = self._config, {"weights": scored_weights(self._config.ema)}
        if self.metric.startswith("eval/"):
            known = own_settings(EnvConfig)
            env = {name: value for name, value in encode(config.env).items() if known[name].affects_score}
            env["max_episode_steps"] = config.eval.max_episode_steps
            for name in ("max_episode_steps", *SUITE_SETTINGS):  # stored scores may have no entry for these
                if env[name] is None:
                    del env[name]
            return weights | {"env": json.dumps(env, sort_keys=True), "n_episodes": config.eval.n_episodes}
        return weights | (self._validation.measure if self._validation else {})

    def _check_flags(self) -> None:
        config, settings = self._config, self._config.validation
        for flag in ("eval_steps", "eval_epochs", "max_eval_samples"):
            if getattr(config, flag) and self._validation is None:
                raise UserError(
                    f"--{flag} needs episodes to validate on. Add --dataset.eval_split=0.1 or --dataset.eval_episodes."
                )
        for flag in ("at_start", "best_metric", "patience"):
            if getattr(settings, flag) and not self._metrics:
                raise UserError(
                    f"--validation.{flag} needs scores. Add --dataset.eval_split=0.1, --dataset.eval_episodes "
                    "or --env.type."
                )
        if settings.best_metric not in (None, *self._metrics):
            raise UserError(
                f"--validation.best_metric={settings.best_metric} is not among this run's scores. "
                f"Use one of: {', '.join(self._metrics[:8])}."
            )


def _sound_weights(checkpoint: Path, ema: EmaConfig) -> Path | None:
    """Only these are checked, since people delete an old checkpoint's training state for its size."""
    if not (folder := scored_folder(checkpoint, ema)).is_dir():
        return None
    try:
        verify_weights(folder)
        verify_processors(folder)
    except UserError as error:
        logger.warning("%s is kept, but can't be the best. %s", checkpoint.name, str(error).splitlines()[0])
        return None
    return folder


def _predicts(config: PolicyConfig) -> bool:
    """Whether the policy gives chunks of actions, whose error can be measured."""
    if config.capabilities.keeps_episode_state:
        return False
    return config.builtin or build_policy(config, meta=config.large).predicts
