"""From a checkpoint to a policy that is ready to act."""

import pkgutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.checkpoint.paths import AVERAGED_WEIGHTS, WEIGHTS
from paceline.compat.files import WEIGHTS_FILE
from paceline.compat.formats import format_of
from paceline.compat.pretrained import Pretrained, load_config, read_pretrained
from paceline.config.module import with_module
from paceline.config.policy import PolicyConfig
from paceline.device.precision import resolve_precision
from paceline.device.selection import take_device
from paceline.errors import UserError
from paceline.formatting import counted
from paceline.inference.agent import Agent
from paceline.inference.interface import Autocast, Predictor
from paceline.inference.predictor import PolicyPredictor
from paceline.policies.build import build_policy
from paceline.policies.interface import Policy
from paceline.policies.processor import Processor

CANNOT_ACT = (
    "This policy can't act: that takes a method predict and, for a plain module, a LeRobot dataset, "
    "which says what it observes."
)


def choose_weights(path: str, revision: str | None = None, averaged: bool | None = None) -> Pretrained:
    """By default the weights that `path` names; of a run or a checkpoint, those that it scored."""
    named = read_pretrained(path, revision)
    if averaged is None:
        return named
    folder = named.folder
    is_one_of_a_pair = folder.name in (WEIGHTS, AVERAGED_WEIGHTS)
    has_average = is_one_of_a_pair and folder.with_name(AVERAGED_WEIGHTS).is_dir()
    if averaged and not has_average:
        raise UserError(
            f"{path} has no averaged weights, which training keeps with --ema.enable. "
            "Leave out --ema.use_for_eval."
        )
    wanted = folder.with_name(AVERAGED_WEIGHTS if averaged else WEIGHTS) if is_one_of_a_pair else folder
    return named if wanted == folder else read_pretrained(str(wanted))


def load_predictor(
    pretrained: Pretrained, config: PolicyConfig, device: torch.device, autocast: Autocast = nullcontext
) -> Predictor:
    """`config` is the checkpoint's, with any overrides."""
    config.check_statistics_of(pretrained.config)
    format_ = format_of(config)
    processor = format_.load_processor(pretrained, config, device.type)
    policy = build_policy(processor.config, meta=config.large)
    if not (policy.predicts or config.implementation.predictor):
        raise UserError(f"{CANNOT_ACT} Its weights are in {pretrained.folder / WEIGHTS_FILE}.")
    stored = format_.weights(pretrained, policy)
    weights = {
        name: stored[name].to(device, own.dtype, copy=True) for name, own in policy.state_dict().items()
    }
    policy.load_state_dict(weights, assign=True)
    return make_predictor(policy.to(device).eval(), processor.to(device), device, autocast)


def make_predictor(
    policy: Policy, processor: Processor, device: torch.device, autocast: Autocast
) -> Predictor:
    own = policy.config.implementation.predictor
    kind = pkgutil.resolve_name(own) if own else PolicyPredictor
    return kind(policy, processor, device, autocast)


def load_policy(
    path: str | Path,
    *,
    policy: nn.Module | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    source: int | None = None,
    **settings: Any,
) -> Agent:
    """An agent that takes raw observations and returns actions in the robot's units.

    `path` and `settings`, such as `device`, are as for `load_config`. `policy` is for a checkpoint of a plain
    module: an instance of it, of which a copy gets the weights. `source` is for a policy that was trained on a
    mixture: the place, from 0, of the dataset whose robot this is.
    """
    config = load_config(path, revision=revision, trust_remote_code=trust_remote_code, **settings)
    if policy is not None:
        config = with_module(config, policy)
    device = take_device(config.device)
    precision = resolve_precision(None, config, None, device)
    pretrained = choose_weights(str(path), revision)
    robot, count = pretrained.robot, len(pretrained.robot.recordings) or 1
    if source not in (None, *range(count)):
        raise UserError(
            f"source={source} is out of range: the policy was trained on {counted(count, 'dataset')}."
        )
    robot = robot if source is None else robot.only(source)
    return Agent(load_predictor(pretrained, config, device, precision.autocast), robot)
