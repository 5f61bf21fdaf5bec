"""One rank's time in a run's folder: claim it, train what is left, and hand the policy over."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from paceline.checkpoint import run_folder
from paceline.checkpoint.checksums import verify_processors, verify_weights
from paceline.checkpoint.paths import SCORED
from paceline.checkpoint.scoreboard import Scoreboard, read_scoreboard
from paceline.checkpoint.state import scored_folder
from paceline.compat.pretrained import read_pretrained
from paceline.compat.upload import upload_policy
from paceline.config.train import TrainConfig
from paceline.device.selection import tune_kernels
from paceline.distributed.parallelize import is_compiler_failure
from paceline.distributed.shards import whole
from paceline.errors import UserError
from paceline.launch.signals import on_stop_signals
from paceline.metrics import STANDING_STILL
from paceline.tracking.console import LogFile
from paceline.training.checkpointer import is_disk_full, write_failure
from paceline.training.context import RunContext
from paceline.training.loop import Loop
from paceline.training.measure.memory import check_state_fits, is_out_of_memory, out_of_memory
from paceline.training.plan import Plan, Progress
from paceline.training.resume import find_resume, progress_at
from paceline.training.setup.starting_point import Resume, first_processor
from paceline.training.speedups.choice import choose_speedups

logger = logging.getLogger(__name__)


def run_session(context: RunContext, log_file: LogFile) -> None:
    config, world = context.config, context.world
    with _failures_explained(context):
        loop = _train(context, log_file)
        if context.inputs.policy is not None:
            _hand_back(context, loop)
        if config.policy.push_to_hub:
            logger.info("Uploaded to %s", world.from_main(partial(_upload, context)))


def _upload(context: RunContext) -> str:
    folder = _final(context.config, context.folder)
    # On the Hub there are no checksums to tell.
    verify_weights(folder)
    verify_processors(folder)
    return upload_policy(folder, context.config, context.export_notes)


def _train(context: RunContext, log_file: LogFile) -> Loop | None:
    """None if nothing was left to do."""
    config, world, evaluator = context.config, context.world, context.evaluator
    resume, earlier, logged = world.from_main(partial(_claim_folder, context))
    log_file.open(context.folder / "logs" / f"rank{world.rank}.log")
    progress = progress_at(resume)
    plan = Plan(config, context.batching, len(context.samples), progress)
    evaluator.counts_start |= context.inputs.policy is not None
    if world.device.type == "cuda":
        tune_kernels(config.cudnn_deterministic, config.tf32)  # before any step is scored again
    if resume is not None and earlier is not None:
        evaluator.take_over(earlier, resume, partial(first_processor, config, context.dataset, resume, world))
    world.from_main(partial(_tidy_checkpoints, context))
    owes_report = not logged and bool(plan.logs(progress) or evaluator.due(plan, progress))
    if not owes_report and (progress.step >= plan.steps or evaluator.out_of_patience):
        logger.info("This run has already finished, %s", _outcome(context, progress))
        return None
    check_state_fits(context)
    choose_speedups(context, resume, progress.step, plan.steps)
    loop = Loop(context, plan, progress, resume)
    if resume is not None and not logged:
        loop.train_step.meter.totals = dict(resume.saved.unlogged)
    with on_stop_signals(loop.stop):
        if owes_report:
            loop.report()
        loop.run()
    logger.info("Finished %s", _outcome(context, progress))
    return loop


def _claim_folder(context: RunContext) -> tuple[Resume | None, Scoreboard | None, bool]:
    """The checkpoint to resume from, the scores up to it, and whether its step has been logged."""
    context.stack.enter_context(run_folder.locked(context.folder))
    context.checkpoints.sweep()
    context.checkpoints.adopt_copies()
    if (resume := find_resume(context)) is None:
        return None, None, run_folder.rewind(context.folder, None)
    earlier = run_folder.scores_up_to(context.folder, resume.saved.step, bool(context.evaluator.metric))
    return resume, earlier, run_folder.rewind(context.folder, resume.saved.step)


def _tidy_checkpoints(context: RunContext) -> None:
    """A kill may have come between a score and its link; --keep_last may be the answer to a full disk."""
    checkpoints, board = context.checkpoints, context.evaluator.board
    best = [board.best["step"]] if board.best else board.kept
    if len(best) == 1 and checkpoints.path(best[0]).exists():
        checkpoints.link("best", checkpoints.path(best[0]))
    checkpoints.prune(context.config.keep_last, board.kept)


def final_weights(config: TrainConfig, folder: Path) -> dict[str, Tensor]:
    return dict(read_pretrained(_final(config, folder)).weights(config.policy.build()))


def _final(config: TrainConfig, folder: Path) -> Path:
    """The last weights; after an early stop, which they caused by getting worse, the best."""
    board = read_scoreboard(folder)
    stopped_early = board is not None and board.best and board.exhausts(config.validation.patience)
    return scored_folder(folder / run_folder.CHECKPOINTS / ("best" if stopped_early else "last"), config.ema)


def _hand_back(context: RunContext, loop: Loop | None) -> None:
    """Leave the caller's model as a plain one, with the final weights."""
    config, model = context.config, context.inputs.policy
    layout, evaluator = context.layout, context.evaluator
    weights: Mapping[str, Tensor]
    if loop is None or (evaluator.out_of_patience and evaluator.board.best):
        unsaved = loop.checkpointer.best_weights if loop else None
        weights = context.world.from_main(lambda: unsaved or final_weights(config, context.folder))
    else:
        weights = {
            name: whole(value) for name, value in loop.train_step.weights(config.ema.use_for_eval).items()
        }
    if loop is not None and (layout.uses_fsdp or layout.recompute or layout.compile.enable):
        # These rewrite a model's classes and methods, and torch has no way back.
        plain = config.policy.build().to(context.world.device).unwrapped
        model.__class__, model.__dict__ = type(plain), vars(plain)
    model.load_state_dict(weights)


def _outcome(context: RunContext, progress: Progress) -> str:
    evaluator, saves, lines = context.evaluator, context.config.save_checkpoint, [f"at step {progress.step}."]
    if evaluator.out_of_patience:
        lines.append(f"It stopped early: {evaluator.metric} had ceased to improve.")
    if saves:
        weights = _final(context.config, context.folder)
        link = weights.with_name(SCORED)
        lines.append(f"The policy is in {link if link.resolve() == weights.resolve() else weights}")
    if (best := evaluator.board.best) is not None:
        metric, still = evaluator.board.metric, best.get(STANDING_STILL)
        where = f", in {context.checkpoints.root / 'best'}" if saves else "."
        lines.append(f"The best {metric} was {best[metric]:.4g}, at step {best['step']}{where}")
        if metric == "val/action_error" and still is not None:
            verdict = "" if best[metric] < still else ", so by this score the policy is no better"
            lines.append(f"Standing still scores {still:.4g}{verdict}.")
        if best["step"] == 0:
            lines.append("No step scored better than the policy that the run started from.")
    return "\n".join(lines)


@contextlib.contextmanager
def _failures_explained(context: RunContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(context) from error
        if is_disk_full(error):
            raise write_failure(context.folder, error) from error
        if context.layout.compile.enable and is_compiler_failure(error):
            raise UserError(
                f"torch.compile failed: {textwrap.shorten(str(error), 300)}\n"
                "Choose another --accelerator.compile.backend, or use --accelerator.compile.enable=false."
            ) from error
        raise
