"""From a checked setup to a loop that is ready to run."""

import contextlib
import logging
from functools import partial

from paceline.bridge.policy import BridgedPolicy
from paceline.config.codec import encode
from paceline.data.items import ItemDataset, ItemSamples
from paceline.engine import run_folder
from paceline.engine.banner import banner
from paceline.engine.buffers import ShareBuffers
from paceline.engine.devices import tune_kernels
from paceline.engine.export import Exporter
from paceline.engine.feed import Feed
from paceline.engine.flops import arithmetic
from paceline.engine.frozen_cache import open_frozen_cache
from paceline.engine.hooks import Hooks
from paceline.engine.loop import Loop
from paceline.engine.lora import find_base
from paceline.engine.model import build_model
from paceline.engine.plan import Plan, Progress
from paceline.engine.profiler import check_profiler
from paceline.engine.reporter import Reporter
from paceline.engine.resume import Resume
from paceline.engine.saved_run import SavedRun
from paceline.engine.saver import Saver, restore
from paceline.engine.setup import Setup
from paceline.engine.starting_point import first_processor, first_weights
from paceline.engine.trainer import Trainer
from paceline.policies.processor import Processor
from paceline.tracking.trackers import Trackers, open_trackers

logger = logging.getLogger(__name__)


def build_loop(
    setup: Setup, plan: Plan, progress: Progress, resume: Resume | None, carries_metrics: bool
) -> Loop:
    """`carries_metrics`: the checkpoint's metrics have yet to be logged."""
    config, world, folder = setup.config, setup.world, setup.folder
    check_profiler(config.profiler, plan.steps)
    if world.device.type == "cuda":
        tune_kernels(config.cudnn_deterministic, config.tf32)
    processor = first_processor(config, setup.dataset, resume, world)
    base = world.from_main(partial(find_base, config, resume.checkpoint if resume else None))
    trainer = _build_trainer(setup, plan, progress, resume)
    if resume is not None and carries_metrics:
        trainer.meter.totals = dict(resume.saved.unlogged)
    feed, cache = _open_feed(setup, trainer, processor)
    logger.info(banner(setup, trainer, cache))
    for note in setup.export_notes:
        logger.warning(note)
    if resume is not None:
        logger.info("Resuming from step %d, in %s", progress.step, resume.checkpoint)

    with world.patient():
        trackers = _open_records(setup, progress) if world.is_main else Trackers({})
        flops = arithmetic(trainer, feed)
    reporter = Reporter(trainer, folder, trackers, resume.saved.elapsed_s if resume else 0.0, flops)
    shares_buffers = config.policy.foreign and world.size > 1
    hooks = Hooks([ShareBuffers()] * shares_buffers + [*setup.given.callbacks], trainer, folder)
    describe, export = partial(_describe, setup, trainer, reporter), Exporter(setup, trainer, processor, base)
    saver = Saver(
        trainer,
        setup.checkpoints,
        setup.judge.board.kept,
        describe,
        export,
        trackers.log_checkpoint,
        hooks.saved,
    )
    setup.stack.callback(saver.close)
    world.barrier()
    return Loop(trainer, feed, processor, saver, setup.judge, reporter, hooks, folder)


def _build_trainer(setup: Setup, plan: Plan, progress: Progress, resume: Resume | None) -> Trainer:
    config, layout, precision, world = setup.config, setup.layout, setup.precision, setup.world
    weights = first_weights(config, resume)
    policy, model = build_model(config, weights, layout, precision, world, setup.given.policy)
    if isinstance(policy, BridgedPolicy):
        policy.start_at(progress.step, plan.batching.accumulation)
    trainer = Trainer(config, policy, model, layout, precision, plan, progress, world)
    if resume is not None:
        restore(trainer, resume)
    return trainer


def _open_feed(setup: Setup, trainer: Trainer, processor: Processor) -> tuple[Feed, str]:
    """With the banner's words about its cache."""
    config, dataset, samples, policy = setup.config, setup.dataset, setup.samples, trainer.policy
    if isinstance(dataset, ItemDataset) or isinstance(samples, ItemSamples):
        frozen, cache = None, samples.describe()
    else:
        with setup.world.patient():
            frozen, cache = open_frozen_cache(config, dataset, samples, policy, processor, setup.precision)
    if frozen is not None:
        setup.stack.callback(frozen.close)
    feed = Feed(config, samples, policy, processor, trainer.plan, trainer.progress, setup.world, frozen)
    setup.stack.callback(feed.close)
    return feed, cache


def _open_records(setup: Setup, progress: Progress) -> Trackers:
    run_folder.write_json(setup.folder / run_folder.CONFIG, encode(setup.config))
    trackers = open_trackers(setup.config, setup.folder, progress.step)
    return setup.stack.enter_context(contextlib.closing(trackers))


def _describe(setup: Setup, trainer: Trainer, reporter: Reporter) -> SavedRun:
    return SavedRun(
        step=trainer.progress.step,
        samples=trainer.progress.samples,
        elapsed_s=reporter.elapsed_s,
        config=encode(setup.config),
        data_fingerprint=setup.dataset.fingerprint,
        unlogged=dict(trainer.meter.totals),
        held_out=setup.dataset.held_out_episodes,
    )
