"""From a checkpoint to a policy that is ready to act."""

from contextlib import nullcontext
from pathlib import Path

import torch

from paceline.compat.pretrained import Pretrained, read_pretrained
from paceline.config.policy import PolicyConfig
from paceline.engine.model import build_policy
from paceline.errors import UserError
from paceline.eval.agent import Autocast, Predictor

_PLAIN, _AVERAGED = "pretrained_model", "pretrained_model_ema"


def choose_weights(path: str, revision: str | None = None, averaged: bool | None = None) -> Pretrained:
    """By default the weights that `path` names; of a run or a checkpoint, the average if it has one."""
    named = read_pretrained(path, revision)
    folder = named.folder
    is_one_of_a_pair = folder.name in (_PLAIN, _AVERAGED)
    has_average = is_one_of_a_pair and folder.with_name(_AVERAGED).is_dir()
    if averaged is None:
        if folder.resolve() == Path(path).expanduser().resolve():
            return named
        averaged = has_average
    if averaged and not has_average:
        raise UserError(
            f"{path} has no averaged weights, which training keeps with --ema.enable. "
            "Leave out --ema.use_for_eval."
        )
    wanted = folder.with_name(_AVERAGED if averaged else _PLAIN) if is_one_of_a_pair else folder
    return named if wanted == folder else read_pretrained(str(wanted))


def load_predictor(
    pretrained: Pretrained, config: PolicyConfig, device: torch.device, autocast: Autocast = nullcontext
) -> Predictor:
    """`config` is the checkpoint's, with any overrides."""
    processor = config.build_processor(pretrained.stats).to(device)
    policy = build_policy(config, meta=config.large)
    stored = pretrained.weights(policy)
    weights = {
        name: stored[name].to(device, own.dtype, copy=True) for name, own in policy.state_dict().items()
    }
    policy.load_state_dict(weights, assign=True)
    return Predictor(policy.to(device).eval(), processor, device, autocast)
