"""The training loop. Every rank runs the same lines."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from paceline.engine.feed import Feed
from paceline.engine.hooks import Hooks
from paceline.engine.judge import Judge
from paceline.engine.profiler import profiling
from paceline.engine.reporter import Reporter
from paceline.engine.saver import Saver
from paceline.engine.shared_work import is_shared, shared_fault
from paceline.engine.signals import ScoringAbandoned, StopRequest
from paceline.engine.trainer import Trainer
from paceline.errors import Interrupted
from paceline.policies.processor import Processor
from paceline.tracking.console import progress_bar

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    trainer: Trainer
    feed: Feed
    processor: Processor
    saver: Saver
    judge: Judge
    reporter: Reporter
    hooks: Hooks
    folder: Path
    stop: StopRequest = field(default_factory=StopRequest)
    _has_stepped: bool = field(default=False, init=False)

    def run(self) -> None:
        trainer, saver, judge = self.trainer, self.saver, self.judge
        world, plan, progress = trainer.world, trainer.plan, trainer.progress
        with self._followed() as advance:
            while progress.step < plan.steps and not judge.out_of_patience:
                self._step()
                fault = self.feed.fault
                stop_signal, overdue, faulty = world.largest(
                    self.stop.signal_number, saver.overdue, fault is not None
                )
                # Saving comes first, so that it overlaps with evaluation and can't be lost to it.
                if overdue or plan.saves(progress):
                    saver.save()
                if plan.logs(progress) or judge.due(plan, progress):
                    self.report()
                if stop_signal and progress.step < plan.steps:
                    self._save_and_leave()
                if faulty and not judge.out_of_patience and (error := shared_fault(world, fault)):
                    self._save_and_fail(error)
                advance()
        saver.wait()

    def report(self) -> None:
        """Score this step if that is due, and log it."""
        self.trainer.check_gradients()
        self.trainer.meter.collect()
        try:
            scores = self.judge.score(
                self.trainer, self.processor, self.folder, lambda: self.stop.signal_number > 0
            )
        except ScoringAbandoned:
            # The resume will score this step, and log it then.
            self._save_and_leave()
        except Exception as error:
            if is_shared(error):
                self._save_and_fail(error)
            raise
        metrics = self.reporter.measure() | scores
        # First, since a resume scores a step again only if it hasn't been logged.
        improved = self.judge.observe(metrics, self.folder)
        self.reporter.publish(metrics)
        self.hooks.reported(scores, metrics)
        if improved:
            self.saver.save_as_best()
        elif self.judge.out_of_patience:
            self.saver.save()
        self.trainer.meter.restart_clock()

    def _step(self) -> None:
        compiles = self.trainer.layout.compile.enable and not self._has_stepped
        with self.trainer.world.patient() if compiles else contextlib.nullcontext():
            self.trainer.step(self.feed)
        self._has_stepped = True
        self.hooks.stepped()

    @contextlib.contextmanager
    def _followed(self) -> Iterator[Callable[[], None]]:
        """Yields what ends each step: the checks that cost no wait, the progress bar and the profiler."""
        trainer, world = self.trainer, self.trainer.world

        def advance() -> None:
            if world.device.type == "cpu":
                trainer.check_gradients()  # a GPU is asked at logged and saved steps alone
            self.saver.check()
            advance_bar()
            advance_profiler()

        with (
            progress_bar(trainer.progress.step, trainer.plan.steps, show=world.is_main) as advance_bar,
            profiling(trainer.config.profiler, self.folder / "traces", world) as advance_profiler,
        ):
            trainer.meter.restart_clock()
            yield advance

    def _save_and_fail(self, error: Exception) -> NoReturn:
        self.saver.save()
        self.saver.wait()
        if self.trainer.config.save_checkpoint and (step := self.trainer.progress.step):
            logger.warning(
                "An error stops the run. Step %d is saved: mend the cause, and repeat the command with "
                "--output_dir=%s to resume.",
                step,
                self.folder,
            )
        raise error

    def _save_and_leave(self) -> NoReturn:
        self.saver.save()
        self.saver.wait()
        (number,) = self.trainer.world.largest(self.stop.signal_number)
        config = self.trainer.config
        outcome = (
            f"It is saved: repeat the command, with --output_dir={self.folder}, to resume."
            if config.save_checkpoint
            else "Nothing is saved, as --save_checkpoint=false asks."
        )
        name = signal.Signals(number).name
        raise Interrupted(f"Stopped by {name} after step {self.trainer.progress.step}. {outcome}", number)
