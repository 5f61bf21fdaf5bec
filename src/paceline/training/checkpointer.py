"""Checkpoints: a copy in the loop, and everything else in the background."""

import errno
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from paceline.checkpoint import state as saved_run
from paceline.checkpoint.folder import sync
from paceline.checkpoint.state import SavedRun
from paceline.compat.pretrained import read_pretrained
from paceline.compat.weights import is_sound
from paceline.config.serialization import encode
from paceline.distributed.shards import copy_to_main, fill
from paceline.errors import PacelineError, UserError
from paceline.formatting import counted
from paceline.metrics import METRICS
from paceline.training.context import RunContext
from paceline.training.export import Exporter
from paceline.training.measure.reporter import Reporter
from paceline.training.setup.starting_point import Resume
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)


class Checkpointer:
    """All ranks call every method. Rank 0 alone writes, so hosts need share no file system."""

    def __init__(
        self,
        context: RunContext,
        train_step: TrainStep,
        export: Exporter,
        reporter: Reporter,
        on_saved: Callable[[int, Path], None],
    ) -> None:
        """`on_saved` gets each checkpoint once it is whole, in the loop's thread."""
        self._context, self._export, self._reporter, self._on_saved = context, export, reporter, on_saved
        self._world, self._config, self._checkpoints = context.world, context.config, context.checkpoints
        self._train_step, self._spared = train_step, context.evaluator.board.kept
        self._buffers = {name for name, _ in train_step.policy.named_buffers(remove_duplicate=False)}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        context.stack.callback(self._writer.shutdown)
        self._pending: list[Future[int | None]] = []
        self._saved_step, self._saved_at = train_step.progress.step, time.monotonic()
        self.best_weights: dict[str, Tensor] | None = None
        """On rank 0, for a run that may stop early and writes no checkpoint."""

    @property
    def overdue(self) -> bool:
        minutes = self._config.save_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self) -> None:
        if self._config.save_checkpoint and self._saved_step != self._train_step.progress.step:
            self._save()

    def _save(self) -> None:
        train_step, world = self._train_step, self._world
        train_step.check_gradients()
        train_step.meter.collect()
        # One copy at a time bounds the memory: a slow disk holds up the run, and skips no checkpoint.
        self.wait()
        # Pinned memory is never given back, which large models can't afford.
        copy = partial(
            copy_to_main, world, pinned=world.device.type == "cuda" and not self._config.policy.large
        )
        weights, state = copy(train_step.weights()), copy(train_step.state())
        averages = copy(train_step.ema.weights) if train_step.ema else None
        copied = torch.cuda.current_stream().record_event() if world.device.type == "cuda" else None
        self._in_background(partial(self._write, self._describe(), weights, averages, state, copied))
        self._saved_step, self._saved_at = train_step.progress.step, time.monotonic()

    def save_as_best(self) -> None:
        config, train_step = self._config, self._train_step
        if config.save_checkpoint:
            # Step 0 is saved for no other reason, since it is where the run starts anyway.
            if train_step.progress.step == 0 and not self._world.from_main(self._checkpoints.path(0).exists):
                self._save()
            self.save()
            self._in_background(partial(self._link_best, self._saved_step))
        elif config.validation.patience:
            self.best_weights = copy_to_main(self._world, train_step.weights(config.ema.use_for_eval), False)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        while self._pending and self._pending[0].done():
            self._finish_oldest()

    def wait(self) -> None:
        def finish() -> None:
            while self._pending:
                self._finish_oldest()

        self._world.from_main(finish)

    def _describe(self) -> SavedRun:
        train_step, dataset = self._train_step, self._context.dataset
        return SavedRun(
            step=train_step.progress.step,
            samples=train_step.progress.samples,
            elapsed_s=self._reporter.elapsed_s,
            config=encode(self._config),
            data_fingerprint=dataset.fingerprint,
            unlogged=dict(train_step.meter.totals),
            held_out=list(dataset.held_out_episodes),
            stream=dict(dataset.stream),
            speedups=self._context.speedups,
        )

    def _finish_oldest(self) -> None:
        if (step := self._pending.pop(0).result()) is not None:
            self._on_saved(step, self._checkpoints.path(step))

    def _in_background(self, job: Callable[[], int | None]) -> None:
        previous = self._pending[-1:]

        def after_previous() -> int | None:
            # After a failed write, `best` must not move, nor anything be pruned.
            for future in previous:
                future.result()
            return job()

        if self._world.is_main:
            self._pending.append(self._writer.submit(after_previous))

    def _link_best(self, step: int) -> None:
        self._checkpoints.link("best", self._checkpoints.path(step))
        self._checkpoints.prune(self._config.keep_last, self._spared)

    def _sync_metrics(self) -> None:
        """A power cut must not leave this file behind the checkpoints, or those steps would never be logged."""
        if (metrics := self._checkpoints.root.with_name(METRICS)).exists():
            sync(metrics)

    def _write(
        self,
        run: SavedRun,
        weights: dict[str, Tensor],
        averages: dict[str, Tensor] | None,
        state: dict[str, Tensor],
        copied: torch.cuda.Event | None,
    ) -> int:
        if copied is not None:
            torch.cuda.set_device(copied.device)  # a new thread starts on GPU 0
            copied.synchronize()
        _refuse_non_finite(run.step, self._buffers, weights, averages or {})
        final = self._checkpoints.path(run.step)
        try:
            self._sync_metrics()
            with self._checkpoints.writing(run.step) as draft:
                self._export(draft / saved_run.WEIGHTS, weights)
                if averages is not None:
                    self._export(draft / saved_run.AVERAGED_WEIGHTS, weights | averages)
                saved_run.write_state(draft, run, state)
        except (OSError, SafetensorError) as error:
            raise write_failure(final, error) from error
        logger.info("Saved %s", final)
        self._reporter.trackers.log_checkpoint(run.step, final / saved_run.scored_weights(self._config.ema))
        self._checkpoints.prune(self._config.keep_last, self._spared)
        return run.step


def is_disk_full(error: Exception) -> bool:
    # safetensors passes on the system's words, but not its number.
    said = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    return said and isinstance(error, OSError | SafetensorError)


def write_failure(path: Path, error: Exception) -> PacelineError:
    full = is_disk_full(error)
    remedy = "Free some space, or add --keep_last=2," if full else "Mend that,"
    return PacelineError(
        f"Can't write {path}: {'the disk is full' if full else 'writing failed'} ({error}).\n"
        f"Every earlier checkpoint is intact. {remedy} and repeat the command to resume."
    )


def restore(train_step: TrainStep, resume: Resume) -> None:
    """Load all but the weights. What the checkpoint lacks, after a change of settings, starts afresh."""
    world, checkpoint = train_step.world, resume.checkpoint
    source = saved_run.read_tensors(checkpoint) if world.is_main else None
    stored = world.from_main(lambda: set(source or ()))
    if (missing := sorted(train_step.state().keys() - stored)) and not resume.changed:
        raise UserError(
            f"{checkpoint} lacks {counted(len(missing), 'tensor')} of the training state, such as {missing[0]}. "
            "Move it away to resume from the one before, or start from its weights with --policy.path."
        )
    fill(world, {name: value for name, value in train_step.state().items() if name in stored}, source)
    averaged = checkpoint / saved_run.AVERAGED_WEIGHTS
    if train_step.ema is not None and train_step.config.peft is None and world.from_main(averaged.exists):
        averages = read_pretrained(averaged).weights(train_step.policy) if world.is_main else None
        fill(world, train_step.ema.weights, averages)


def _refuse_non_finite(step: int, buffers: set[str], *groups: dict[str, Tensor]) -> None:
    for name, tensor in (entry for group in groups for entry in group.items()):
        if not is_sound(tensor, is_buffer=name in buffers):
            raise PacelineError(
                f"{name} is not finite after step {step}, so that step was not saved and training stops.\n"
                "Every earlier checkpoint is finite. Lower --optimizer.lr."
            )
