"""Noise on the robot's state. The actions stay the demonstration's, so they show the way back to its path."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from paceline.errors import UserError
from paceline.features import STATE, Batch, Feature, Stats
from paceline.rng import Draw

_DRAW = "augment.state"


class StateNoise:
    """The frames of a sample's window share one offset, which leaves the velocity between them as it was."""

    def __init__(self, share: float, inputs: Mapping[str, Feature], stats: Stats) -> None:
        """`share` is of each joint's standard deviation."""
        self.draws: dict[str, Draw] = {}
        if not share:
            return
        if STATE not in inputs:
            raise UserError(
                f"--dataset.state_noise has no effect: the policy reads no {STATE}. Leave it out."
            )
        shape, spreads = inputs[STATE].shape, stats.get(STATE, {}).get("std", ())
        if np.size(spreads) != np.prod(shape) or not np.isfinite(spreads).all():
            raise UserError(
                f"--dataset.state_noise needs the statistic 'std' of {STATE}. Take the statistics from a dataset "
                "that has it (when fine-tuning, with --finetune.stats=dataset), or leave the flag out."
            )
        self._spreads = torch.tensor(share * np.reshape(spreads, shape), dtype=torch.float32, device="cpu")
        self.draws[_DRAW] = Draw("normal", shape)

    def __call__(self, batch: Batch, draws: Mapping[str, Tensor]) -> Batch:
        """On the host, before all else that reads the state: relative actions, and pi0.5's prompt."""
        if not self.draws:
            return batch
        state, offsets = batch[STATE], draws[_DRAW] * self._spreads
        return batch | {STATE: state + (offsets if state.ndim == offsets.ndim else offsets[:, None])}
