"""What follows a step, a score or a save without being part of the training: the user's callbacks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from paceline.engine.callbacks import Callback, RunState
from paceline.engine.trainer import Trainer
from paceline.policies.module import ModulePolicy


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], trainer: Trainer, folder: Path) -> None:
        self._callbacks, self._trainer, self._folder = callbacks, trainer, folder

    def stepped(self) -> None:
        self._each(lambda callback, run: callback.on_step(run))

    def reported(self, scores: Mapping[str, float], metrics: Mapping[str, float]) -> None:
        if scores:
            self._each(lambda callback, run: callback.on_validation(run, dict(scores)))
        self._each(lambda callback, run: callback.on_log(run, dict(metrics)))

    def saved(self, step: int, checkpoint: Path) -> None:
        self._each(lambda callback, run: callback.on_save(run, checkpoint), step)

    def _each(self, call: Callable[[Callback, RunState], None], step: int | None = None) -> None:
        trainer, policy = self._trainer, self._trainer.policy
        for callback in self._callbacks:
            run = RunState(
                step=trainer.progress.step if step is None else step,
                steps=trainer.plan.steps,
                rank=trainer.world.rank,
                policy=policy.module if isinstance(policy, ModulePolicy) else policy,
                folder=self._folder,
            )
            with trainer.world.patient():
                call(callback, run)
