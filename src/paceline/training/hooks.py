"""What follows a step, a score or a save without being part of the training: the user's callbacks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from paceline.training.callbacks import Callback, RunState
from paceline.training.step import TrainStep


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], train_step: TrainStep, folder: Path) -> None:
        self._callbacks, self._train_step, self._folder = callbacks, train_step, folder

    def stepped(self) -> None:
        self._each(lambda callback, run: callback.on_step(run))

    def reported(self, scores: Mapping[str, float], metrics: Mapping[str, float]) -> None:
        if scores:
            self._each(lambda callback, run: callback.on_validation(run, dict(scores)))
        self._each(lambda callback, run: callback.on_log(run, dict(metrics)))

    def saved(self, step: int, checkpoint: Path) -> None:
        self._each(lambda callback, run: callback.on_save(run, checkpoint), step)

    def _each(self, call: Callable[[Callback, RunState], None], step: int | None = None) -> None:
        train_step = self._train_step
        for callback in self._callbacks:
            run = RunState(
                step=train_step.progress.step if step is None else step,
                steps=train_step.plan.steps,
                rank=train_step.world.rank,
                policy=train_step.policy.unwrapped,
                folder=self._folder,
            )
            with train_step.world.patient():
                call(callback, run)
