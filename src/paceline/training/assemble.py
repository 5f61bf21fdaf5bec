"""From a checked setup to a loop that is ready to run."""

import contextlib
import logging
from functools import partial

from paceline.checkpoint import run_folder
from paceline.checkpoint.state import SavedRun
from paceline.config.codec import encode
from paceline.device.selection import tune_kernels
from paceline.policies.processor import Processor
from paceline.tracking.trackers import Trackers, open_trackers
from paceline.training.buffers import ShareBuffers
from paceline.training.checkpointer import Checkpointer, restore
from paceline.training.context import RunContext
from paceline.training.export import Exporter
from paceline.training.frozen_cache import open_frozen_cache
from paceline.training.hooks import Hooks
from paceline.training.loader import BatchLoader
from paceline.training.loop import Loop
from paceline.training.measure.banner import banner
from paceline.training.measure.flops import arithmetic
from paceline.training.measure.profiler import check_profiler
from paceline.training.measure.reporter import Reporter
from paceline.training.plan import Plan, Progress
from paceline.training.setup.lora import find_base
from paceline.training.setup.model import build_model
from paceline.training.setup.resume import Resume
from paceline.training.setup.starting_point import first_processor, first_weights
from paceline.training.step import TrainStep

logger = logging.getLogger(__name__)


def build_loop(
    context: RunContext, plan: Plan, progress: Progress, resume: Resume | None, carries_metrics: bool
) -> Loop:
    """`carries_metrics`: the checkpoint's metrics have yet to be logged."""
    config, world, folder = context.config, context.world, context.folder
    check_profiler(config.profiler, plan.steps)
    if world.device.type == "cuda":
        tune_kernels(config.cudnn_deterministic, config.tf32)
    processor = first_processor(config, context.dataset, resume, world)
    base = world.from_main(partial(find_base, config, resume.checkpoint if resume else None))
    train_step = _build_train_step(context, plan, progress, resume)
    if resume is not None and carries_metrics:
        train_step.meter.totals = dict(resume.saved.unlogged)
    loader, cache = _open_loader(context, train_step, processor)
    logger.info(banner(context, train_step, cache))
    for note in context.export_notes:
        logger.warning(note)
    if resume is not None:
        logger.info("Resuming from step %d, in %s", progress.step, resume.checkpoint)

    with world.patient():
        trackers = _open_records(context, progress) if world.is_main else Trackers({})
        flops = arithmetic(train_step, loader)
    reporter = Reporter(train_step, folder, trackers, resume.saved.elapsed_s if resume else 0.0, flops)
    shares_buffers = world.size > 1 and not config.policy.capabilities.constant_buffers
    hooks = Hooks([ShareBuffers()] * shares_buffers + [*context.inputs.callbacks], train_step, folder)
    describe, export = (
        partial(_describe, context, train_step, reporter),
        Exporter(context, train_step, processor, base),
    )
    checkpointer = Checkpointer(
        train_step,
        context.checkpoints,
        context.evaluator.board.kept,
        describe,
        export,
        trackers.log_checkpoint,
        hooks.saved,
    )
    context.stack.callback(checkpointer.close)
    world.barrier()
    return Loop(train_step, loader, processor, checkpointer, context.evaluator, reporter, hooks, folder)


def _build_train_step(
    context: RunContext, plan: Plan, progress: Progress, resume: Resume | None
) -> TrainStep:
    config, layout, precision, world = context.config, context.layout, context.precision, context.world
    weights = first_weights(config, resume)
    policy, model = build_model(config, weights, layout, precision, world, context.inputs.policy)
    policy.start_at(progress.step, plan.batching.accumulation)
    train_step = TrainStep(config, policy, model, layout, precision, plan, progress, world)
    if resume is not None:
        restore(train_step, resume)
    return train_step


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


def _open_records(context: RunContext, progress: Progress) -> Trackers:
    run_folder.write_json(context.folder / run_folder.CONFIG, encode(context.config))
    trackers = open_trackers(context.config, context.folder, progress.step)
    return context.stack.enter_context(contextlib.closing(trackers))


def _describe(context: RunContext, train_step: TrainStep, reporter: Reporter) -> SavedRun:
    return SavedRun(
        step=train_step.progress.step,
        samples=train_step.progress.samples,
        elapsed_s=reporter.elapsed_s,
        config=encode(context.config),
        data_fingerprint=context.dataset.fingerprint,
        unlogged=dict(train_step.meter.totals),
        held_out=list(context.dataset.held_out_episodes),
    )
