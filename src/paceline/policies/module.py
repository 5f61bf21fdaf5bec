"""Someone else's `nn.Module`, as a policy."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from paceline.config.module import ModuleConfig
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import LEAF, STRUCTURE, Batch
from paceline.policies.interface import Draws, LossTerm, Policy
from paceline.rng import Draw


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
        self._signature = inspect.signature(module.forward)
        if isinstance(module, Policy) and isinstance(getattr(module, "config", config), type(config)):
            module.config = config

    @property
    def unwrapped(self) -> nn.Module:
        return self.module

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
        arguments, keywords = _arguments(self._signature, _unpacked(batch))
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(
                f"{type(self.module).__name__}.forward doesn't fit the items ({error}). Give it an argument for "
                "each part of a tuple or key of a dict, or one named batch for all, and return the loss."
            ) from None
        return self.module(*arguments, **keywords)

    def _split(self, result: Any) -> tuple[Tensor, Mapping[str, Any]]:
        loss = result
        metrics: Mapping[str, Any] = {}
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


def from_config(config: ModuleConfig) -> ModulePolicy:
    if config.module is None:
        raise UserError(
            "This policy is a plain nn.Module, which only your code can build. "
            "In Python, pass one as policy= to paceline.train, paceline.evaluate or paceline.load_policy."
        )
    return ModulePolicy(copy.deepcopy(config.module), config)


def check_result(policy: Policy, _inputs: Any, result: Any) -> None:
    """A forward hook, for the mistakes that the interface invites."""
    terms = policy.loss_terms()
    is_dict = isinstance(result, Mapping) and (terms.keys() <= result.keys() or not policy.training)
    if not is_dict or not all(isinstance(each, Tensor) and each.numel() == 1 for each in result.values()):
        raise UserError(
            f"A Policy's forward must return a dict of scalar tensors, with the sum over the batch of "
            f"{', '.join(map(repr, terms))}. For a mean loss, subclass nn.Module instead."
        )


def check_module(module: nn.Module, shards: bool) -> None:
    """Refuse what couldn't be saved or sharded."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise UserError(
                f"{name} is no tensor, so no checkpoint can hold it. Keep that state in a buffer."
            )
        if nn.parameter.is_lazy(value):
            raise UserError(f"{name} is lazy and has no shape yet. Call the module on one batch first.")
        if shards and isinstance(value, nn.Parameter) and value.ndim == 0:
            raise UserError(f"FSDP can't shard {name}, which is a scalar. Give it the shape (1,).")


def _arguments(forward: inspect.Signature, item: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """A tuple is spread over several arguments, and a dict over those that are named after its keys."""
    parameters = forward.parameters
    kinds = {each.kind for each in parameters.values()}
    # One with a default other than None, such as reduction="mean", is an option and no input.
    inputs = [name for name, each in parameters.items() if each.default is None or each.default is each.empty]
    takes_one = len(inputs) == 1 and not kinds & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
    # torch's own layers, which have no loss, call their one argument `input`.
    takes_whole = inputs[:1] == ["batch"] or (takes_one and inputs != ["input"])
    if isinstance(item, list | tuple) and not takes_whole:
        return item, {}
    if isinstance(item, Mapping) and not takes_whole:
        named = {key: item[key] for key in item if key in parameters}
        if named or kinds == {Parameter.VAR_KEYWORD}:
            return (), dict(item) if Parameter.VAR_KEYWORD in kinds else named
    return (item,), {}


def _unpacked(batch: Batch) -> Any:
    if STRUCTURE not in batch:
        return batch
    structure = batch[STRUCTURE]
    return tree_unflatten([batch[f"{LEAF}{number}"] for number in range(structure.num_leaves)], structure)
