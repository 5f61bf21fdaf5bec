"""Someone else's `nn.Module`, as a policy."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from paceline.config.policy import PolicyConfig
from paceline.draws import Draw
from paceline.errors import UserError
from paceline.features import LEAF, STRUCTURE, Batch
from paceline.policies.interface import Draws, LossTerm, Policy


class ModulePolicy(Policy):
    """Of the interface's methods, the module may have any or none. Its `forward` returns a mean loss."""

    module: Any

    def __init__(self, module: nn.Module, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        # Its members become ours and it is no member itself, so every tensor keeps its name.
        members = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(module)[name] for name in members}, module=module)
        self._is_plain = not isinstance(module, Policy)
        self._parameters_of_forward = inspect.signature(module.forward).parameters
        if isinstance(module, Policy) and not hasattr(module, "config"):
            module.config = config

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.train(mode)
        return self

    def forward(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        self.module.training = self.training
        if not self._is_plain:
            return self.module(_unpacked(batch), draws)
        loss, metrics = self._split(self._call(batch))
        scalars = {
            name: value.detach() if isinstance(value, Tensor) else loss.new_full((), float(value))
            for name, value in metrics.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }
        return scalars | {"loss": loss * len(batch["index"])}

    def predict(self, batch: Batch, draws: Draws) -> Tensor:
        actions = self.module.predict(batch) if self._is_plain else self.module.predict(batch, draws)
        return (actions[:, None] if actions.ndim == 2 else actions).float()

    @property
    def predicts(self) -> bool:
        has_method = hasattr(self.module, "predict") if self._is_plain else self.module.predicts
        return has_method and bool(self.config.output_features)

    def loss_terms(self) -> dict[str, LossTerm]:
        return super().loss_terms() if self._is_plain else self.module.loss_terms()

    def loss_draws(self) -> dict[str, Draw]:
        return {} if self._is_plain else self.module.loss_draws()

    def predict_draws(self) -> dict[str, Draw]:
        return {} if self._is_plain else self.module.predict_draws()

    def units(self) -> list[nn.Module]:
        return list(self._optional("units") or ())

    def after_step(self) -> None:
        self._optional("after_step")

    def _optional(self, method: str) -> Any:
        found = getattr(self.module, method, None)
        return found() if inspect.ismethod(found) else None

    def _call(self, batch: Batch) -> Any:
        """A tuple is spread over several arguments, and a dict over those that are named after its keys."""
        item, parameters = _unpacked(batch), self._parameters_of_forward
        if isinstance(item, Mapping):
            if any(name in item for name in parameters) or next(iter(parameters), "kwargs") == "kwargs":
                takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
                return self.module(**{key: item[key] for key in item if takes_all or key in parameters})
        elif isinstance(item, list | tuple) and self._takes_several(len(item)):
            return self.module(*item)
        elif isinstance(item, list | tuple) and (len(parameters) != 1 or self._is_torchs_own):
            raise UserError(
                f"{type(self.module).__name__}.forward takes {len(parameters)} argument{'s' * (len(parameters) != 1)}, "
                f"and an item has {len(item)} parts. Write a forward that takes them all and returns the loss."
            )
        return self.module(item)

    @property
    def _is_torchs_own(self) -> bool:
        return self.module.forward.__module__.startswith("torch.nn.")

    def _takes_several(self, count: int) -> bool:
        parameters = self._parameters_of_forward.values()
        return len(parameters) >= count or any(each.kind is each.VAR_POSITIONAL for each in parameters)

    def _split(self, result: Any) -> tuple[Tensor, Mapping[str, Any]]:
        loss, metrics = result, {}
        if isinstance(result, Mapping):
            loss, metrics = result.get("loss", result), result
        elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None):
            loss, metrics = result[0], result[1] or {}
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(
                f"{type(self.module).__name__}.forward returns {found}. It must return the batch's mean "
                'loss: a scalar tensor, a dict with "loss", or (loss, dict of metrics).'
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(
                f"The loss of {type(self.module).__name__} depends on no trainable parameter. "
                "Return it without .detach() or .item()."
            )
        return loss.float().reshape(()), metrics


def check_module(module: nn.Module, shards: bool) -> None:
    """Refuse what couldn't be saved or sharded."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise UserError(
                f"{name} is no tensor, so no checkpoint can hold it. Keep that state in a buffer."
            )
        if isinstance(value, nn.parameter.UninitializedTensorMixin):
            raise UserError(f"{name} is lazy and has no shape yet. Call the module on one batch first.")
        if shards and isinstance(value, nn.Parameter) and value.ndim == 0:
            raise UserError(f"FSDP can't shard {name}, which is a scalar. Give it the shape (1,).")


def _unpacked(batch: Batch) -> Any:
    if STRUCTURE not in batch:
        return batch
    structure = batch[STRUCTURE]
    return tree_unflatten([batch[f"{LEAF}{number}"] for number in range(structure.num_leaves)], structure)
