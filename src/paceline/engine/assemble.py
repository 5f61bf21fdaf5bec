"""From a config to a running loop, on one rank. What can be refused is refused before anything costly."""

import contextlib
import errno
import logging
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from paceline.compat.hub import check_upload, upload_policy
from paceline.compat.pretrained import save_pretrained
from paceline.compat.train_config import write_train_config
from paceline.config.codec import encode
from paceline.config.train import TrainConfig
from paceline.data.dataset import open_dataset
from paceline.engine import run_folder
from paceline.engine.accelerate import launcher_settings
from paceline.engine.banner import banner
from paceline.engine.checkpoint_folder import CheckpointFolder
from paceline.engine.devices import tune_kernels
from paceline.engine.feed import Feed
from paceline.engine.flops import arithmetic
from paceline.engine.frozen_cache import open_frozen_cache
from paceline.engine.judge import Judge
from paceline.engine.layout import resolve_layout
from paceline.engine.loop import Loop
from paceline.engine.lora import ADAPTER, export_adapter, find_base, merged
from paceline.engine.memory import is_out_of_memory, out_of_memory
from paceline.engine.model import build_model
from paceline.engine.parallelize import is_compiler_failure
from paceline.engine.plan import Plan, Progress, resolve_batching
from paceline.engine.precision import resolve_precision
from paceline.engine.presets import resolve_optimization
from paceline.engine.profiler import check_profiler
from paceline.engine.relative_actions import with_joint_names
from paceline.engine.reporter import Reporter
from paceline.engine.resume import Resume, find_resume
from paceline.engine.saved_run import WEIGHTS, SavedRun, scored_weights
from paceline.engine.saver import Export, Saver, restore, write_failure
from paceline.engine.signals import on_stop_signals
from paceline.engine.starting_point import first_statistics, first_weights, saved_rename_map
from paceline.engine.trainer import Trainer
from paceline.engine.world import World
from paceline.errors import UserError
from paceline.features import ACTION, Stats
from paceline.policies.features import bind_features
from paceline.tracking.console import LogFile
from paceline.tracking.trackers import Trackers, open_trackers

logger = logging.getLogger(__name__)


def _warn_of_idle_settings(config: TrainConfig) -> None:
    # These two work without the trace.
    traced = replace(config.profiler, nvtx=False, peak_tflops=None)
    for name, section in (("ema", config.ema), ("profiler", traced)):
        if not section.enable and section != type(section)():
            logger.warning("The settings --%s.* have no effect without --%s.enable=true.", name, name)


class Run:
    def __init__(
        self,
        asked: TrainConfig,
        folder: Path,
        world: World,
        stack: contextlib.ExitStack,
        ranks: int | None = None,
    ) -> None:
        """Resolve and check the settings and the data. Nothing is written yet.

        A dry run plans for `ranks` that it hasn't started.
        """
        self.asked, self.folder, self.world, self._stack = asked, folder, world, stack
        check_upload(asked)
        _warn_of_idle_settings(asked)
        self.launcher = launcher_settings(world.placement.local_size)
        self.layout = resolve_layout(asked, self.launcher, ranks or world.size)
        self.batching = resolve_batching(asked, ranks or world.size, self.launcher.accumulation)
        flag = asked.accelerator.mixed_precision
        self.precision = resolve_precision(flag, asked.policy, self.launcher.precision, world.device)
        optimizer, scheduler = resolve_optimization(asked, self.launcher.grad_clip_norm)
        with world.patient():
            self.dataset = open_dataset(
                asked.dataset, rename_map=asked.rename_map, tolerance_s=asked.tolerance_s
            )
            policy = bind_features(
                asked.policy,
                self.dataset.features,
                rename_map=asked.rename_map,
                saved_rename_map=partial(saved_rename_map, asked),
                allow_new_sizes=asked.finetune.restart_resized,
            )
            policy = with_joint_names(policy, self.dataset)
            self.samples = self.dataset.samples(policy.windows())
            stack.callback(self.samples.close)
            self.config = replace(
                asked,
                policy=policy,
                optimizer=optimizer,
                scheduler=scheduler,
                global_batch_size=self.batching.total,
                accelerator=replace(asked.accelerator, mixed_precision=self.precision.name),
            )
            self.judge = Judge(self.config, self.dataset, world, stack)
        self.checkpoints = CheckpointFolder(folder / run_folder.CHECKPOINTS)

    def train(self, log_file: LogFile) -> None:
        try:
            self._train(log_file)
        except Exception as error:
            if is_out_of_memory(error):
                raise out_of_memory(self.world.device, self.batching, self.layout, self.precision) from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise write_failure(self.folder, error) from error
            if self.layout.compile.enable and is_compiler_failure(error):
                raise UserError(
                    f"torch.compile failed: {textwrap.shorten(str(error), 300)}\n"
                    "Choose another --accelerator.compile.backend, or use --accelerator.compile.enable=false."
                ) from error
            raise

    def _train(self, log_file: LogFile) -> None:
        world, judge = self.world, self.judge
        resume, history = world.from_main(self._claim_folder)
        log_file.open(self.folder / "logs" / f"rank{world.rank}.log")
        progress = Progress(resume.saved.step, resume.saved.samples) if resume else Progress()
        plan = Plan(self.config, self.batching, len(self.samples), progress)
        for metrics in history:
            judge.observe(metrics)
        world.from_main(self._tidy_checkpoints)
        logged = bool(history) and history[-1]["step"] == progress.step
        owes_report = not logged and bool(plan.logs(progress) or judge.due(plan, progress))
        if owes_report or (progress.step < plan.steps and not judge.out_of_patience):
            loop = self._build_loop(plan, progress, resume, carries_metrics=not logged)
            with on_stop_signals(loop.stop):
                if owes_report:
                    loop.report()
                loop.run()
            logger.info("Finished %s", self._outcome(progress))
        else:
            logger.info("This run has already finished, %s", self._outcome(progress))
        if self.config.policy.push_to_hub:
            upload = partial(upload_policy, self._final_policy, self.config, self.dataset.export_notes())
            logger.info("Uploaded to %s", world.from_main(upload))

    @property
    def _final_policy(self) -> Path:
        return self.checkpoints.root / "last" / scored_weights(self.config.ema)

    def _claim_folder(self) -> tuple[Resume | None, list[dict[str, float]]]:
        self._stack.enter_context(run_folder.locked(self.folder))
        self.checkpoints.sweep()
        resume = find_resume(self.checkpoints, self.config, self.batching, self.dataset.fingerprint)
        return resume, run_folder.rewind(self.folder, resume.saved.step if resume else None)

    def _tidy_checkpoints(self) -> None:
        """A kill may have come between a score and its link; --keep_last may be the answer to a full disk."""
        best = self.checkpoints.path(self.judge.best[0]) if self.judge.best else None
        if best is not None and best.exists():
            self.checkpoints.link("best", best)
        self.checkpoints.prune(self.config.keep_last)

    def _build_loop(
        self, plan: Plan, progress: Progress, resume: Resume | None, carries_metrics: bool
    ) -> Loop:
        config, world, stack = self.config, self.world, self._stack
        check_profiler(config.profiler, plan.steps)
        if world.device.type == "cuda":
            tune_kernels(config.cudnn_deterministic)
        stats = world.from_main(partial(first_statistics, config, self.dataset, resume))
        with world.patient():
            processor = config.policy.build_processor(stats)
        base = world.from_main(partial(find_base, config, resume.checkpoint if resume else None))
        policy, model = build_model(config, first_weights(config, resume), self.layout, self.precision, world)
        trainer = Trainer(config, policy, model, self.layout, self.precision, plan, progress, world)
        if resume is not None:
            restore(trainer, resume)
            trainer.meter.totals = dict(resume.saved.unlogged) if carries_metrics else {}
        with world.patient():
            frozen, cache = open_frozen_cache(
                config, self.dataset, self.samples, policy, processor, self.precision
            )
        if frozen is not None:
            stack.callback(frozen.close)
        feed = stack.enter_context(
            contextlib.closing(Feed(config, self.samples, policy, processor, plan, progress, world, frozen))
        )
        logger.info(banner(trainer, self.dataset, self.samples, cache, self.folder, self.launcher.note))
        for note in self.dataset.export_notes():
            logger.warning(note)
        if resume is not None:
            logger.info("Resuming from step %d, in %s", progress.step, resume.checkpoint)

        trackers = Trackers({})
        with world.patient():
            if world.is_main:
                run_folder.write_config(self.folder, encode(config))
                trackers = stack.enter_context(
                    contextlib.closing(open_trackers(config, self.folder, progress.step))
                )
            flops = arithmetic(trainer, feed)
        reporter = Reporter(trainer, self.folder, trackers, resume.saved.elapsed_s if resume else 0.0, flops)

        def describe() -> SavedRun:
            return SavedRun(
                step=progress.step,
                samples=progress.samples,
                elapsed_s=reporter.elapsed_s,
                config=encode(config),
                data_fingerprint=self.dataset.fingerprint,
                unlogged=dict(trainer.meter.totals),
            )

        trainable = set(trainer.optimizer.parameters)
        adapter = partial(export_adapter, config, base, trainable, processor.stats) if base else None
        export = partial(self._export, plan, processor.stats, adapter)
        saver = Saver(trainer, self.checkpoints, describe, export, trackers.log_checkpoint)
        stack.callback(saver.close)
        world.barrier()
        return Loop(trainer, feed, processor, saver, self.judge, reporter, self.folder)

    def _export(
        self, plan: Plan, stats: Stats, adapter: Export | None, folder: Path, weights: dict[str, Tensor]
    ) -> None:
        config = self.config
        names = self.dataset.names(ACTION)
        if adapter is not None and folder.name == WEIGHTS:
            adapter(folder.with_name(ADAPTER), weights)
        weights = merged(weights, config.peft)
        save_pretrained(
            folder, config.policy, weights, stats, rename_map=config.rename_map, action_names=names
        )
        write_train_config(
            folder,
            replace(self.asked, policy=config.policy, output_dir=str(self.folder)),
            steps=plan.steps,
            batch_size=self.batching.size * self.batching.accumulation,
            optimizer=config.optimizer,
            scheduler=config.scheduler,
        )

    def _outcome(self, progress: Progress) -> str:
        judge, lines = self.judge, [f"at step {progress.step}."]
        if judge.out_of_patience:
            lines.append(f"It stopped early: {judge.metric} had ceased to improve.")
        if self.config.save_checkpoint:
            lines.append(f"The policy is in {self._final_policy}")
        if judge.best is not None:
            where = f", in {self.checkpoints.root / 'best'}" if self.config.save_checkpoint else "."
            lines.append(f"The best {judge.metric} was {judge.best[1]:.4g}, at step {judge.best[0]}{where}")
        return "\n".join(lines)
