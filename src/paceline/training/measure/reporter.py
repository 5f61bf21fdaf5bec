"""A logged step goes to the console, to metrics.jsonl and to the trackers."""

import logging
import math
import time

from paceline.checkpoint.run_folder import CONFIG, rollouts_folder, write_json
from paceline.config.serialization import encode
from paceline.formatting import counted
from paceline.metrics import METRICS, append_metrics
from paceline.tracking.console import step_line
from paceline.tracking.trackers import Trackers, open_trackers
from paceline.training.batch_loader import BatchLoader
from paceline.training.context import RunContext
from paceline.training.measure.flops import arithmetic
from paceline.training.measure.memory import peak_memory_gb
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self, context: RunContext, train_step: TrainStep, loader: BatchLoader, elapsed_s: float
    ) -> None:
        self._train_step, self._folder = train_step, context.folder
        self.trackers = Trackers({})
        with context.world.patient():
            if context.world.is_main:
                write_json(context.folder / CONFIG, encode(context.recorded))
                self.trackers = open_trackers(context.config, context.folder, train_step.progress.step)
                context.stack.callback(self.trackers.close)
            self._arithmetic = arithmetic(train_step, loader)
        self._started = time.monotonic() - elapsed_s
        self._skipped = int(train_step.guard.skipped)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def measure(self) -> dict[str, float]:
        """The training's metrics since the last call, over all ranks."""
        train_step, progress, plan = self._train_step, self._train_step.progress, self._train_step.plan
        metrics = {
            "step": progress.step,
            "samples": progress.samples,
            "epochs": progress.samples / plan.epoch_samples,
        }
        if not (means := train_step.meter.read()):
            return metrics
        rate = plan.batching.total / means["step_s"]
        # A policy's own metrics can't displace the run's.
        metrics |= {name: mean for name, mean in means.items() if name not in metrics} | {
            "lr": train_step.lr,
            "samples_per_s": rate,
            "elapsed_s": self.elapsed_s,
            "skipped_steps": int(train_step.guard.skipped),
            "peak_memory_gb": max(train_step.world.gather(peak_memory_gb(train_step.world.device))),
        }
        if train_step.guard.scales_loss:
            metrics["loss_scale"] = float(train_step.guard.scale)
        if self._arithmetic is not None:
            flops, peak_tflops = self._arithmetic
            metrics["tflops"] = flops * rate / train_step.world.size / 1e12
            metrics["mfu"] = metrics["tflops"] / peak_tflops
        return metrics

    def publish(self, metrics: dict[str, float]) -> None:
        step, world = int(metrics["step"]), self._train_step.world
        logger.info(step_line(metrics, self._train_step.plan.steps))
        if skipped := int(metrics.get("skipped_steps", self._skipped)) - self._skipped:
            self._skipped += skipped
            scale = metrics.get("loss_scale", math.nan)
            cause = (
                f"fp16 overflowed; the loss scale is now {scale:g}" if scale >= 1 else "non-finite gradient"
            )
            logger.warning("Skipped %s (%s).", counted(skipped, "step"), cause)
        if world.is_main:
            append_metrics(self._folder / METRICS, metrics)
            with world.patient():
                self.trackers.log(step, metrics)
                for video in sorted(rollouts_folder(self._folder, step).glob("videos/**/*.mp4"))[:1]:
                    self.trackers.log_video(step, video)
