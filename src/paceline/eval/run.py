"""`paceline eval` as a function. The process that only starts ranks imports no torch."""

import contextlib
import json
import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.config.evaluation import EvalRunConfig
from paceline.config.fields.section import check_sections
from paceline.config.module import with_module
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.launch.accelerate import launcher_settings
from paceline.launch.output_folder import output_folder, quiet_torch
from paceline.launch.placement import find_placement
from paceline.launch.supervisor import run_on_ranks
from paceline.tracking.console import console, progress_bar

if TYPE_CHECKING:
    from torch import nn

logger = logging.getLogger(__name__)


def evaluate(config: EvalRunConfig, *, policy: "nn.Module | None" = None) -> dict[str, Any]:
    """Score the checkpoint at `config.policy.pretrained_path`, and return what eval_info.json holds.

    `policy` is for a checkpoint of a plain module: an instance of it, of which a copy gets the weights.
    """
    if not isinstance(config, EvalRunConfig) or not isinstance(config.policy, PolicyConfig):
        raise UserError(
            "evaluate takes EvalRunConfig(policy=load_config(CHECKPOINT), env=EnvConfig(type=…))."
        )
    if config.policy.pretrained_path is None:
        raise UserError("No policy to evaluate. Take config.policy from load_config(CHECKPOINT).")
    check_sections(config)
    quiet_torch()
    if policy is not None:
        config = replace(config, policy=with_module(config.policy, policy))
    with output_folder(config, "eval") as folder:
        info = run_on_ranks(partial(_evaluate_on_rank, config, folder), config.nproc)
    return info or json.loads((folder / "eval_info.json").read_bytes())


def _evaluate_on_rank(config: EvalRunConfig, own_choice: Path) -> dict[str, Any]:
    from paceline.device.precision import resolve_precision
    from paceline.device.selection import tune_kernels
    from paceline.distributed.world import join_world
    from paceline.eval.simulation import Simulation
    from paceline.inference.loading import choose_weights, load_predictor

    policy = config.policy
    assert policy.pretrained_path is not None
    with console(find_placement().rank), join_world(policy.device) as world, contextlib.ExitStack() as stack:
        tune_kernels(deterministic=False, tf32=config.tf32)
        flag = config.accelerator.mixed_precision
        precision = resolve_precision(flag, policy, launcher_settings().precision, world.device)
        with world.patient():
            saved = choose_weights(
                policy.pretrained_path, policy.pretrained_revision, config.ema.use_for_eval
            )
            simulation = Simulation(config, world, policy, saved.robot.tasks, saved.robot)
            stack.callback(simulation.close)
            predictor = load_predictor(saved, simulation.policy_config, world.device, precision.autocast)
        folder = world.from_main(lambda: _make_folder(own_choice))
        logger.info("Weights    %s", saved.folder)
        tasks = simulation.spec.tasks
        where = tasks[0].name if len(tasks) == 1 else f"each of {len(tasks)} tasks"
        logger.info("Episodes   %d in %s, from seed %d", config.eval.n_episodes, where, config.seed)
        logger.info("Ranks      %d on %s, in %s", world.size, world.device.type, precision)
        own_episodes = len(simulation.starts[:: world.size])
        with progress_bar(0, own_episodes, show=world.is_main, unit="episode") as advance:
            info = simulation.play(predictor, folder, advance)
        logger.info("Results    %s", folder / "eval_info.json")
        _show_scores(info)
    return info


def _show_scores(info: dict[str, Any]) -> None:
    overall = info["overall"]
    if len(info["per_task"]) > 1 and overall["reports_success"]:
        for task in info["per_task"]:
            logger.info("Task       %(n_success)d of %(n_episodes)d in %(task)s", task)
    logger.info("Reward     best %(avg_max_reward).3f and total %(avg_sum_reward).3f, on average", overall)
    if overall["reports_success"]:
        logger.info(
            "Success    %(pc_success).1f%% (95%% interval %(pc_success_low).1f to %(pc_success_high).1f)",
            overall,
        )


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    return folder
