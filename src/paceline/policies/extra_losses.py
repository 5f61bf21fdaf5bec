"""A user's losses on top of a built-in policy's own. They train with it, and are no part of what it exports."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from paceline.errors import UserError
from paceline.features import Batch
from paceline.policies.interface import LossTerm, loss_sum

Loss = Callable[[Batch, Tensor, Tensor], Tensor]
"""The batch, the predicted actions (B, T, A) and the policy's features (B, N, width) -> each sample's loss (B,)."""

EXTRA = "extra_losses."
"""How the names of their parameters start."""


class ExtraLosses(nn.Module):
    """Empty unless a run adds some. One value for each sample makes the loss the same however a batch is split."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.terms: dict[str, LossTerm] = {}
        self._losses: dict[str, Loss] = {}

    def add(self, name: str, loss: Loss, weight: float) -> None:
        self.terms[name], self._losses[name] = LossTerm(weight), loss
        if isinstance(loss, nn.Module):
            self.add_module(name, loss)

    @property
    def apply_now(self) -> bool:
        """Not in validation, so that val/loss compares runs with and without them."""
        return self.training and bool(self.terms)

    def forward(self, batch: Batch, actions: Tensor, features: Tensor) -> dict[str, Tensor]:
        sums = {}
        for name, loss in self._losses.items():
            values = loss(batch, actions, features)
            if not isinstance(values, Tensor) or values.shape != actions.shape[:1]:
                found = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
                raise UserError(
                    f"The extra loss {name} returns {found}. Return one value for each sample, "
                    f"in a tensor of the shape ({len(actions)},)."
                )
            sums[name] = loss_sum(values.float()[:, None], batch)
        return sums

    def state_dict(self, *_: Any, destination: Any = None, **__: Any) -> Any:
        """Adds nothing, so that the policy's weights are those of a plain one."""
        return destination

    def own_state(self) -> dict[str, Tensor]:
        return super().state_dict()


def extra_losses_of(policy: nn.Module) -> ExtraLosses:
    """Every built-in policy has them."""
    return cast(ExtraLosses, policy.extra_losses)
