"""The training loop. Every rank runs the same lines."""

import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path

from paceline.engine.feed import Feed
from paceline.engine.judge import Judge
from paceline.engine.profiler import profiling
from paceline.engine.reporter import Reporter
from paceline.engine.saver import Saver
from paceline.engine.signals import StopRequest
from paceline.engine.trainer import Trainer
from paceline.errors import Interrupted
from paceline.policies.processor import Processor
from paceline.tracking.console import progress_bar


@dataclass
class Loop:
    trainer: Trainer
    feed: Feed
    processor: Processor
    saver: Saver
    judge: Judge
    reporter: Reporter
    folder: Path

    def run(self, stop: StopRequest) -> None:
        trainer, saver, judge = self.trainer, self.saver, self.judge
        world, plan, progress = trainer.world, trainer.plan, trainer.progress
        first_step = progress.step
        with (
            progress_bar(progress.step, plan.steps, show=world.is_main) as advance_bar,
            profiling(trainer.config.profiler, self.folder / "traces", world) as advance_profiler,
        ):
            trainer.meter.restart_clock()
            while progress.step < plan.steps and not judge.out_of_patience:
                compiles = trainer.layout.compile.enable and progress.step == first_step
                with world.patient() if compiles else contextlib.nullcontext():
                    trainer.step(self.feed)
                stop_signal, overdue = world.largest(stop.signal_number, saver.overdue)
                scores = bool(judge.due(plan, progress))
                # Saving comes first, so that it overlaps with evaluation and can't be lost to it.
                if stop_signal or overdue or plan.saves(progress):
                    saver.save()
                # There is no time to evaluate after a signal. The resume will, and logs the step then.
                if (scores or plan.logs(progress)) and not (scores and stop_signal):
                    self.report()
                if stop_signal and (scores or progress.step < plan.steps):
                    raise self._interruption(stop_signal)
                if world.device.type == "cpu":
                    trainer.check_gradients()  # free here; a GPU is asked at logged and saved steps alone
                saver.check()
                advance_bar()
                advance_profiler()
        saver.wait()

    def report(self) -> None:
        """Score this step if that is due, and log it."""
        self.trainer.check_gradients()
        metrics = self.reporter.measure() | self.judge.score(self.trainer, self.processor, self.folder)
        self.reporter.publish(metrics)
        if self.judge.observe(metrics):
            self.saver.save_as_best()
        elif self.judge.out_of_patience:
            self.saver.save()
        self.trainer.meter.restart_clock()

    def _interruption(self, number: int) -> Interrupted:
        self.saver.wait()
        config = self.trainer.config
        outcome = (
            f"It is saved: repeat the command, with --output_dir={self.folder}, to resume."
            if config.save_checkpoint
            else "Nothing is saved, as --save_checkpoint=false asks."
        )
        name = signal.Signals(number).name
        return Interrupted(f"Stopped by {name} after step {self.trainer.progress.step}. {outcome}", number)
