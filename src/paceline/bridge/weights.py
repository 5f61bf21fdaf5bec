"""A checkpoint's weights, for a policy whose own loader knows names that its tensors once had."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.bridge.config import refusals
from paceline.bridge.policy import BridgedPolicy
from paceline.compat.pretrained import Pretrained
from paceline.errors import UserError
from paceline.formatting import abridge
from paceline.policies.interface import Policy

logger = logging.getLogger(__name__)

_LOADERS = {"from_pretrained", "_load_checkpoint"}


def checked_weights(
    pretrained: Pretrained, policy: Policy, restart_resized: bool = False
) -> Mapping[str, Tensor]:
    """For any policy. X-VLA's published checkpoints, for one, fit only through its `from_pretrained`."""
    pretrained.fetch_tensors()  # a failed checksum is no matter of names
    try:
        return pretrained.weights(policy, restart_resized=restart_resized)
    except UserError as error:
        if not isinstance(policy, BridgedPolicy) or not _LOADERS & vars(type(policy.module)).keys():
            raise
        return _through_own_loader(pretrained, policy, error)


def _through_own_loader(
    pretrained: Pretrained, policy: BridgedPolicy, misfit: UserError
) -> dict[str, Tensor]:
    """Such loaders only warn of what they miss, so they fill a model of NaNs, where that shows."""
    plain: Any = type(policy.module)

    class Blank(plain):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            for tensor in filter(torch.is_floating_point, self.state_dict().values()):
                tensor.fill_(torch.nan)

    try:
        with refusals(policy.config.type):
            weights = Blank.from_pretrained(pretrained.folder, config=policy.config.theirs()).state_dict()
    except RuntimeError as error:  # torch's, for names and shapes
        raise misfit from error
    if unset := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise UserError(
            f"LeRobot's loader finds no values in {pretrained.folder} for {abridge(unset)}. "
            "Use a whole checkpoint, and leave the policy's architecture as it was saved."
        )
    logger.info("The checkpoint has older names, which LeRobot has translated. Every tensor got a value.")
    return weights
