"""The training loop. Every rank runs the same lines."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from torch import nn

from paceline.distributed.shared_work import ScoringAbandoned, is_shared, shared_fault
from paceline.errors import Interrupted
from paceline.policies.processor import Processor
from paceline.tracking.console import progress_bar
from paceline.training.batch_loader import BatchLoader
from paceline.training.callbacks import Callback, RunState
from paceline.training.checkpointer import Checkpointer, restore
from paceline.training.context import RunContext
from paceline.training.export import Exporter
from paceline.training.frozen_cache import open_frozen_cache
from paceline.training.measure.banner import banner
from paceline.training.measure.profiler import check_profiler, profiling
from paceline.training.measure.reporter import Reporter
from paceline.training.plan import Plan, Progress
from paceline.training.setup.lora import find_base
from paceline.training.setup.model import build_model
from paceline.training.setup.starting_point import Resume, first_processor, first_weights
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, context: RunContext, plan: Plan, progress: Progress, resume: Resume | None) -> None:
        config, world, layout, precision = context.config, context.world, context.layout, context.precision
        self.context, self.evaluator, self.folder = context, context.evaluator, context.folder
        self.stop, self._has_stepped = world.new_stop_request(), False
        check_profiler(config.profiler, plan.steps)
        self.processor = first_processor(config, context.dataset, resume, world)
        base = world.from_main(partial(find_base, config, resume.checkpoint if resume else None))
        weights = first_weights(config, resume)
        policy, model = build_model(config, weights, layout, precision, world, context.inputs.policy)
        policy.start_at(progress.step, plan.batching.accumulation)
        self.train_step = train_step = TrainStep(
            config, policy, model, layout, precision, plan, progress, world
        )
        if resume is not None:
            restore(train_step, resume)
        self.loader, cache = _open_loader(context, train_step, self.processor)
        logger.info(banner(context, train_step, cache))
        for note in context.export_notes:
            logger.warning(note)
        if resume is not None:
            logger.info("Resuming from step %d, in %s", progress.step, resume.checkpoint)
        self.reporter = Reporter(context, train_step, self.loader, resume.saved.elapsed_s if resume else 0.0)
        export = Exporter(context, train_step, self.processor, base)
        self.checkpointer = Checkpointer(context, train_step, export, self.reporter, self._saved)
        world.barrier()

    def run(self) -> None:
        train_step, checkpointer, evaluator = self.train_step, self.checkpointer, self.evaluator
        world, plan, progress = train_step.world, train_step.plan, train_step.progress
        # Within a step no rank can stop, so the wait for the first download comes before it.
        if self.loader.wait_for_stream() and world.largest(self.stop.signal_number)[0]:
            self._save_and_leave()
        with self._followed() as advance:
            while progress.step < plan.steps and not evaluator.out_of_patience:
                self._step()
                fault = self.loader.fault
                stop_signal, overdue, faulty = world.largest(
                    self.stop.signal_number, checkpointer.overdue, fault is not None
                )
                # Saving comes first, so that it overlaps with evaluation and can't be lost to it.
                if overdue or plan.saves(progress):
                    checkpointer.save()
                if plan.logs(progress) or evaluator.due(plan, progress):
                    self.report()
                if stop_signal and progress.step < plan.steps:
                    self._save_and_leave()
                if faulty and not evaluator.out_of_patience and (error := shared_fault(world, fault)):
                    self._save_and_fail(error)
                advance()
        checkpointer.wait()

    def report(self) -> None:
        """Score this step if that is due, and log it."""
        self.train_step.check_gradients()
        self.train_step.meter.collect()
        try:
            scores = self.evaluator.score(
                self.train_step, self.processor, lambda: self.stop.signal_number > 0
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
        improved = self.evaluator.observe(metrics)
        self.reporter.publish(metrics)
        if scores:
            self._notify(lambda callback, run: callback.on_validation(run, dict(scores)))
        self._notify(lambda callback, run: callback.on_log(run, dict(metrics)))
        if improved:
            self.checkpointer.save_as_best()
        elif self.evaluator.out_of_patience:
            self.checkpointer.save()
        self.train_step.meter.restart_clock()

    def _step(self) -> None:
        compiles = self.train_step.layout.compile.enable and not self._has_stepped
        with self.train_step.world.patient() if compiles else contextlib.nullcontext():
            self.train_step.run(self.loader)
        self._has_stepped = True
        self._notify(lambda callback, run: callback.on_step(run))

    def _saved(self, step: int, checkpoint: Path) -> None:
        self._notify(lambda callback, run: callback.on_save(replace(run, step=step), checkpoint))

    def _notify(self, call: Callable[[Callback, RunState], None]) -> None:
        world, plan, progress = self.train_step.world, self.train_step.plan, self.train_step.progress
        for callback in self.context.inputs.callbacks:
            with world.patient():
                call(
                    callback, RunState(progress.step, plan.steps, world.rank, self.folder, self._lend_policy)
                )

    def _lend_policy(self) -> nn.Module:
        """A replay would miss any hook that a callback adds, and any attribute that it sets."""
        if self.train_step.replays and not self.context.asked.accelerator.cuda_graphs:
            logger.warning(
                "A callback takes run.policy, so steps no longer use CUDA graphs. If it changes nothing but "
                "the values of tensors, use --accelerator.cuda_graphs=true."
            )
            self.train_step.stop_replaying()
        return self.train_step.policy.unwrapped

    @contextlib.contextmanager
    def _followed(self) -> Iterator[Callable[[], None]]:
        """Yields what ends each step: the checks that cost no wait, the progress bar and the profiler."""
        train_step, world = self.train_step, self.train_step.world

        def advance() -> None:
            if world.device.type == "cpu":
                train_step.check_gradients()  # a GPU is asked at logged and saved steps alone
            self.checkpointer.check()
            advance_bar()
            advance_profiler()

        with (
            progress_bar(train_step.progress.step, train_step.plan.steps, show=world.is_main) as advance_bar,
            profiling(train_step.config.profiler, self.folder / "traces", world) as advance_profiler,
        ):
            train_step.meter.restart_clock()
            yield advance

    def _save_and_fail(self, error: Exception) -> NoReturn:
        self.checkpointer.save()
        self.checkpointer.wait()
        if self.train_step.config.save_checkpoint and (step := self.train_step.progress.step):
            logger.warning(
                "An error stops the run. Step %d is saved: mend the cause, and repeat the command with "
                "--output_dir=%s to resume. If you change the data, add --allow_changes=true.",
                step,
                self.folder,
            )
        raise error

    def _save_and_leave(self) -> NoReturn:
        self.checkpointer.save()
        self.checkpointer.wait()
        (number,) = self.train_step.world.largest(self.stop.signal_number)
        config = self.train_step.config
        outcome = (
            f"It is saved: repeat the command, with --output_dir={self.folder}, to resume."
            if config.save_checkpoint
            else "Nothing is saved, as --save_checkpoint=false asks."
        )
        name = signal.Signals(number).name
        raise Interrupted(f"Stopped by {name} after step {self.train_step.progress.step}. {outcome}", number)


def _open_loader(context: RunContext, train_step: TrainStep, processor: Processor) -> tuple[BatchLoader, str]:
    """With the banner's words about its cache."""
    config, dataset, samples, policy = context.config, context.dataset, context.samples, train_step.policy
    with context.world.patient():
        frozen, cache = open_frozen_cache(config, dataset, samples, policy, processor, context.precision)
    if frozen is not None:
        context.stack.callback(frozen.close)
    loader = BatchLoader(
        config, samples, policy, processor, train_step.plan, train_step.progress, context.world, frozen
    )
    context.stack.callback(loader.close)
    return loader, cache
