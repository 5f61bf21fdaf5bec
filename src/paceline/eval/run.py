"""`paceline eval` as a function. The process that only starts ranks imports no torch."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.config.evaluation import EvalRunConfig
from paceline.config.fields.section import check_sections
from paceline.config.module import with_module
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.inference.served import ServedConfig, is_url
from paceline.launch.output_folder import output_folder, quiet_torch
from paceline.launch.placement import find_placement
from paceline.launch.supervisor import run_on_ranks
from paceline.tracking.console import console

if TYPE_CHECKING:
    from torch import nn


def evaluate(config: EvalRunConfig, *, policy: "nn.Module | None" = None) -> dict[str, Any]:
    """Score the checkpoint at `config.policy.pretrained_path`, and return what eval_info.json holds.

    Without a simulator that is held_out.json, and with `config.compare` it is comparison.json.
    `policy` is for a checkpoint of a plain module: an instance of it, of which a copy gets the weights.
    """
    if not isinstance(config, EvalRunConfig) or not isinstance(config.policy, PolicyConfig):
        raise UserError(
            "evaluate takes EvalRunConfig(policy=load_config(CHECKPOINT), env=EnvConfig(type=…))."
        )
    if config.policy.pretrained_path is None:
        raise UserError("No policy to evaluate. Take config.policy from load_config(CHECKPOINT).")
    check_sections(config)
    config.__post_init__()
    quiet_torch()
    if policy is not None:
        config = replace(config, policy=with_module(config.policy, policy))
    if config.compare:
        config = replace(config, compared=_compared(config, policy))
    with output_folder(config, "eval") as folder:
        info = run_on_ranks(partial(_evaluate_on_rank, config, folder), config.nproc)
    name = "comparison" if config.compare else "eval_info" if config.env else "held_out"
    return info or json.loads((folder / f"{name}.json").read_bytes())


def _evaluate_on_rank(config: EvalRunConfig, own_choice: Path) -> dict[str, Any]:
    from paceline.device.selection import tune_kernels
    from paceline.distributed.world import join_world
    from paceline.eval.session import Session

    with console(find_placement().rank), join_world(config.policy.device) as world, ExitStack() as stack:
        tune_kernels(deterministic=False, tf32=config.tf32)
        return Session(config, world, own_choice, stack).run()


def _compared(config: EvalRunConfig, module: "nn.Module | None") -> tuple[PolicyConfig, ...]:
    from paceline.compat.pretrained import load_config

    policies = config.compared
    if [each.pretrained_path for each in policies] != config.compare:
        policies = tuple(
            ServedConfig(pretrained_path=path)
            if is_url(path)
            else load_config(path, device=config.policy.device)
            for path in config.compare
        )
    return policies if module is None else tuple(with_module(each, module) for each in policies)
