"""Scoring the policy during training, and which step has scored best."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.engine.loading import CANNOT_ACT, make_predictor
from paceline.engine.lora import merged
from paceline.engine.model import build_policy, whole_copy
from paceline.engine.plan import Plan, Progress
from paceline.engine.shared_work import Stopping
from paceline.engine.simulation import Simulation
from paceline.engine.trainer import Trainer
from paceline.engine.validation import Validation
from paceline.engine.world import World
from paceline.errors import UserError
from paceline.features import ACTION
from paceline.policies.processor import Processor

if TYPE_CHECKING:
    from paceline.data.dataset import Dataset
    from paceline.data.items import ItemDataset

_ROLLOUT_METRICS = ("pc_success", "pc_success_low", "avg_max_reward", "avg_sum_reward")


class Judge:
    def __init__(
        self, config: TrainConfig, dataset: "Dataset | ItemDataset", world: World, stack: contextlib.ExitStack
    ) -> None:
        self._config = config
        self._simulation: Simulation | None = None
        self._validation: Validation | None = None
        self._metrics: list[str] = []
        simulates = config.env is not None and config.env_eval_freq > 0
        predicts = (simulates or dataset.held_out is not None) and _predicts(config.policy)
        if simulates:
            if not (predicts or config.policy.bridged):
                raise UserError(f"{CANNOT_ACT} Or train without a simulator.")
            self._simulation = Simulation(config, world, config.policy, dataset.tasks)
            stack.callback(self._simulation.close)
            self._metrics += [f"eval/{name}" for name in _ROLLOUT_METRICS]
        if dataset.held_out is not None:
            self._validation = Validation(config, world, config.policy, dataset.held_out)
            stack.callback(self._validation.close)
            joints = [f"val/action_error/{joint}" for joint in dataset.names(ACTION)]
            self._metrics += ["val/action_error", "val/loss", *joints] if predicts else ["val/loss"]
        self._check_flags()
        self.metric = config.validation.best_metric or next(iter(self._metrics), "")
        self.best: tuple[int, float] | None = None
        """The step and its score."""
        self._best_merit = (-math.inf, -math.inf)
        self._since_best = 0

    @property
    def out_of_patience(self) -> bool:
        return 0 < self._config.validation.patience <= self._since_best

    @property
    def simulated_names(self) -> set[str]:
        """What --rename_map may name besides the data's features."""
        if self._simulation is not None:
            return set(self._simulation.simulators.description.features)
        return set(self._config.rename_map) if self._config.env else set()  # it is for `paceline eval`

    def due(self, plan: Plan, at: Progress) -> list[Simulation | Validation]:
        scorers = ((self._validation, plan.validates(at)), (self._simulation, plan.simulates(at)))
        return [scorer for scorer, is_due in scorers if scorer is not None and is_due]

    def score(
        self, trainer: Trainer, processor: Processor, folder: Path, stopping: Stopping
    ) -> dict[str, float]:
        scores: dict[str, float] = {}
        if scorers := self.due(trainer.plan, trainer.progress):
            weights = trainer.weights(averaged=self._config.ema.use_for_eval)
            policy = whole_copy(self._config.policy, merged(weights, self._config.peft), trainer.world)
            predictor = make_predictor(policy, processor, trainer.world.device, trainer.precision.autocast)
            for scorer in scorers:
                scores |= scorer.score(predictor, trainer.progress.step, folder, stopping)
        return scores

    def observe(self, metrics: Mapping[str, Any]) -> bool:
        """Take note of a logged step, now or from before a resume. True if it is the best so far."""
        if self.metric not in metrics or metrics["step"] == 0:
            return False
        score = metrics[self.metric]
        improved = score is not None and self._merit(metrics) > self._best_merit
        self._since_best = 0 if improved else self._since_best + 1
        if improved:
            self.best, self._best_merit = (metrics["step"], score), self._merit(metrics)
        return improved

    def _merit(self, metrics: Mapping[str, Any]) -> tuple[float, float]:
        score = metrics[self.metric]
        if not self.metric.startswith("eval/"):
            return -score, 0
        # Success often ties: at 0% early on, and for ever in a simulator that only gives rewards.
        return score, metrics["eval/avg_max_reward" if score else "eval/avg_sum_reward"] or 0

    def _check_flags(self) -> None:
        config, settings = self._config, self._config.validation
        for flag in ("eval_steps", "eval_epochs", "max_eval_samples"):
            if getattr(config, flag) and self._validation is None:
                raise UserError(f"--{flag} needs episodes to validate on. Add --dataset.eval_split=0.1.")
        for flag in ("at_start", "best_metric", "patience"):
            if getattr(settings, flag) and not self._metrics:
                raise UserError(
                    f"--validation.{flag} needs scores. Add --dataset.eval_split=0.1, or --env.type."
                )
        if settings.best_metric not in (None, *self._metrics):
            raise UserError(
                f"--validation.best_metric={settings.best_metric} is not among this run's scores. "
                f"Use one of: {', '.join(self._metrics[:8])}."
            )


def _predicts(config: PolicyConfig) -> bool:
    """Whether the policy gives chunks of actions, whose error can be measured."""
    return not config.bridged and (not config.foreign or build_policy(config, meta=config.large).predicts)
