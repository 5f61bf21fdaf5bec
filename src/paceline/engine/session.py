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

from paceline.compat.files import WEIGHTS_FILE
from paceline.compat.hub import upload_policy
from paceline.compat.pretrained import read_pretrained
from paceline.config.module import ModuleConfig
from paceline.config.train import TrainConfig
from paceline.engine import run_folder
from paceline.engine.assemble import build_loop
from paceline.engine.memory import is_out_of_memory, out_of_memory
from paceline.engine.parallelize import is_compiler_failure
from paceline.engine.plan import Plan, Progress
from paceline.engine.resume import Resume, find_resume, progress_at
from paceline.engine.saved_run import scored_weights
from paceline.engine.saver import is_disk_full, write_failure
from paceline.engine.setup import Setup
from paceline.engine.shards import whole
from paceline.engine.signals import on_stop_signals
from paceline.engine.trainer import Trainer
from paceline.errors import UserError
from paceline.tracking.console import LogFile

logger = logging.getLogger(__name__)


def run_session(setup: Setup, log_file: LogFile) -> None:
    config, world = setup.config, setup.world
    with _failures_explained(setup):
        trainer = _train(setup, log_file)
        if setup.given.policy is not None:
            _hand_back(setup, trainer)
        if config.policy.push_to_hub:
            upload = partial(upload_policy, _final(config, setup.folder), config, setup.export_notes)
            logger.info("Uploaded to %s", world.from_main(upload))


def _train(setup: Setup, log_file: LogFile) -> Trainer | None:
    """None if nothing was left to do."""
    world, judge = setup.world, setup.judge
    resume, history = world.from_main(partial(_claim_folder, setup))
    log_file.open(setup.folder / "logs" / f"rank{world.rank}.log")
    progress = progress_at(resume)
    plan = Plan(setup.config, setup.batching, len(setup.samples), progress)
    for metrics in history:
        judge.observe(metrics)
    world.from_main(partial(_tidy_checkpoints, setup))
    logged = bool(history) and history[-1]["step"] == progress.step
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
    return loop.trainer


def _claim_folder(setup: Setup) -> tuple[Resume | None, list[dict[str, float]]]:
    setup.stack.enter_context(run_folder.locked(setup.folder))
    setup.checkpoints.sweep()
    resume = find_resume(setup.checkpoints, setup.config, setup.batching, setup.dataset.fingerprint)
    return resume, run_folder.rewind(setup.folder, resume.saved.step if resume else None)


def _tidy_checkpoints(setup: Setup) -> None:
    """A kill may have come between a score and its link; --keep_last may be the answer to a full disk."""
    checkpoints, best = setup.checkpoints, setup.judge.best
    if best is not None and checkpoints.path(best[0]).exists():
        checkpoints.link("best", checkpoints.path(best[0]))
    checkpoints.prune(setup.config.keep_last)


def final_weights(config: TrainConfig, folder: Path) -> dict[str, Tensor]:
    pretrained = read_pretrained(_final(config, folder))
    if isinstance(config.policy, ModuleConfig):
        return load_file(pretrained.folder / WEIGHTS_FILE)
    return dict(pretrained.weights(pretrained.config.build()))


def _final(config: TrainConfig, folder: Path) -> Path:
    return folder / run_folder.CHECKPOINTS / "last" / scored_weights(config.ema)


def _hand_back(setup: Setup, trainer: Trainer | None) -> None:
    """Leave the caller's model as a plain one, with the final weights."""
    config, model, layout = setup.config, setup.given.policy, setup.layout
    weights: Mapping[str, Tensor]
    if trainer is None:
        weights = setup.world.from_main(partial(final_weights, config, setup.folder))
    else:
        weights = {name: whole(value) for name, value in trainer.weights(config.ema.use_for_eval).items()}
        if layout.uses_fsdp or layout.recompute or layout.compile.enable:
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
        lines.append(f"The policy is in {_final(setup.config, setup.folder)}")
    if judge.best is not None:
        where = f", in {setup.checkpoints.root / 'best'}" if saves else "."
        lines.append(f"The best {judge.metric} was {judge.best[1]:.4g}, at step {judge.best[0]}{where}")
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
