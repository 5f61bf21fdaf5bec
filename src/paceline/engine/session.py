"""One rank's time in a run's folder: claim it, train what is left, and hand the policy over."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from paceline.compat.checkpoints import SCORED, verify_processors, verify_weights
from paceline.compat.files import WEIGHTS_FILE
from paceline.compat.hub import upload_policy
from paceline.compat.pretrained import read_pretrained
from paceline.compat.scoreboard import STANDING_STILL, Scoreboard, read_scoreboard
from paceline.config.module import ModuleConfig
from paceline.config.train import TrainConfig
from paceline.engine import run_folder
from paceline.engine.assemble import build_loop
from paceline.engine.devices import tune_kernels
from paceline.engine.loop import Loop
from paceline.engine.memory import is_out_of_memory, out_of_memory
from paceline.engine.parallelize import is_compiler_failure
from paceline.engine.plan import Plan, Progress
from paceline.engine.resume import Resume, find_resume, progress_at
from paceline.engine.saved_run import scored_folder
from paceline.engine.saver import is_disk_full, write_failure
from paceline.engine.setup import Setup
from paceline.engine.shards import whole
from paceline.engine.signals import on_stop_signals
from paceline.engine.starting_point import first_processor
from paceline.errors import UserError
from paceline.tracking.console import LogFile

logger = logging.getLogger(__name__)


def run_session(setup: Setup, log_file: LogFile) -> None:
    config, world = setup.config, setup.world
    with _failures_explained(setup):
        loop = _train(setup, log_file)
        if setup.given.policy is not None:
            _hand_back(setup, loop)
        if config.policy.push_to_hub:
            logger.info("Uploaded to %s", world.from_main(partial(_upload, setup)))


def _upload(setup: Setup) -> str:
    folder = _final(setup.config, setup.folder)
    # On the Hub there are no checksums to tell.
    verify_weights(folder)
    verify_processors(folder)
    return upload_policy(folder, setup.config, setup.export_notes)


def _train(setup: Setup, log_file: LogFile) -> Loop | None:
    """None if nothing was left to do."""
    world, judge = setup.world, setup.judge
    resume, earlier, logged = world.from_main(partial(_claim_folder, setup))
    log_file.open(setup.folder / "logs" / f"rank{world.rank}.log")
    progress = progress_at(resume)
    plan = Plan(setup.config, setup.batching, len(setup.samples), progress)
    judge.counts_start |= setup.given.policy is not None
    if resume is not None and earlier is not None:
        if world.device.type == "cuda":
            tune_kernels(
                setup.config.cudnn_deterministic, setup.config.tf32
            )  # so that it scores as the loop will
        processor = partial(first_processor, setup.config, setup.dataset, resume, world)
        judge.take_over(
            earlier, progress.step, bool(resume.changed), setup.folder, processor, setup.precision.autocast
        )
    world.from_main(partial(_tidy_checkpoints, setup))
    owes_report = not logged and bool(plan.logs(progress) or judge.due(plan, progress))
    if not owes_report and (progress.step >= plan.steps or judge.out_of_patience):
        logger.info("This run has already finished, %s", _outcome(setup, progress))
        return None
    loop = build_loop(setup, plan, progress, resume, carries_metrics=not logged)
    with on_stop_signals(loop.stop):
        if owes_report:
            loop.report()
        loop.run()
    logger.info("Finished %s", _outcome(setup, progress))
    return loop


def _claim_folder(setup: Setup) -> tuple[Resume | None, Scoreboard | None, bool]:
    """The checkpoint to resume from, the scores up to it, and whether its step has been logged."""
    setup.stack.enter_context(run_folder.locked(setup.folder))
    setup.checkpoints.sweep()
    setup.checkpoints.adopt_copies()
    resume = find_resume(
        setup.checkpoints, setup.config, setup.batching, setup.dataset.fingerprint, setup.corrections
    )
    step = resume.saved.step if resume else None
    earlier = None if step is None else run_folder.scores_up_to(setup.folder, step, bool(setup.judge.metric))
    return resume, earlier, run_folder.rewind(setup.folder, step)


def _tidy_checkpoints(setup: Setup) -> None:
    """A kill may have come between a score and its link; --keep_last may be the answer to a full disk."""
    checkpoints, board = setup.checkpoints, setup.judge.board
    best = [board.best["step"]] if board.best else board.kept
    if len(best) == 1 and checkpoints.path(best[0]).exists():
        checkpoints.link("best", checkpoints.path(best[0]))
    checkpoints.prune(setup.config.keep_last, board.kept)


def final_weights(config: TrainConfig, folder: Path) -> dict[str, Tensor]:
    pretrained = read_pretrained(_final(config, folder))
    if isinstance(config.policy, ModuleConfig):
        return load_file(pretrained.folder / WEIGHTS_FILE)
    return dict(pretrained.weights(pretrained.config.build()))


def _final(config: TrainConfig, folder: Path) -> Path:
    """The last weights; after an early stop, which they caused by getting worse, the best."""
    board = read_scoreboard(folder)
    stopped_early = board is not None and board.best and board.exhausts(config.validation.patience)
    return scored_folder(folder / run_folder.CHECKPOINTS / ("best" if stopped_early else "last"), config.ema)


def _hand_back(setup: Setup, loop: Loop | None) -> None:
    """Leave the caller's model as a plain one, with the final weights."""
    config, model, layout, judge = setup.config, setup.given.policy, setup.layout, setup.judge
    weights: Mapping[str, Tensor]
    if loop is None or (judge.out_of_patience and judge.board.best):
        unsaved = loop.saver.best_weights if loop else None
        weights = setup.world.from_main(lambda: unsaved or final_weights(config, setup.folder))
    else:
        weights = {
            name: whole(value) for name, value in loop.trainer.weights(config.ema.use_for_eval).items()
        }
    if loop is not None and (layout.uses_fsdp or layout.recompute or layout.compile.enable):
        # These rewrite a model's classes and methods, and torch has no way back.
        plain: Any = config.policy.build().to(setup.world.device)
        plain = plain.module if isinstance(config.policy, ModuleConfig) else plain
        model.__class__, model.__dict__ = type(plain), vars(plain)
    model.load_state_dict(weights)


def _outcome(setup: Setup, progress: Progress) -> str:
    judge, saves, lines = setup.judge, setup.config.save_checkpoint, [f"at step {progress.step}."]
    if judge.out_of_patience:
        lines.append(f"It stopped early: {judge.metric} had ceased to improve.")
    if saves:
        weights = _final(setup.config, setup.folder)
        link = weights.with_name(SCORED)
        lines.append(f"The policy is in {link if link.resolve() == weights.resolve() else weights}")
    if (best := judge.board.best) is not None:
        metric, still = judge.board.metric, best.get(STANDING_STILL)
        where = f", in {setup.checkpoints.root / 'best'}" if saves else "."
        lines.append(f"The best {metric} was {best[metric]:.4g}, at step {best['step']}{where}")
        if metric == "val/action_error" and still is not None:
            verdict = "" if best[metric] < still else ", so by this score the policy is no better"
            lines.append(f"Standing still scores {still:.4g}{verdict}.")
        if best["step"] == 0:
            lines.append("No step scored better than the policy that the run started from.")
    return "\n".join(lines)


@contextlib.contextmanager
def _failures_explained(setup: Setup) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(setup.world.device, setup.batching, setup.layout, setup.precision) from error
        if is_disk_full(error):
            raise write_failure(setup.folder, error) from error
        if setup.layout.compile.enable and is_compiler_failure(error):
            raise UserError(
                f"torch.compile failed: {textwrap.shorten(str(error), 300)}\n"
                "Choose another --accelerator.compile.backend, or use --accelerator.compile.enable=false."
            ) from error
        raise
