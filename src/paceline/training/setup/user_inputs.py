"""The Python objects that a caller passes beside a config, and their checks."""

import json
from dataclasses import dataclass, replace
from typing import Any

from paceline.config.module import with_module
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import decode, encode
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.launch.supervisor import starts_ranks
from paceline.training.callbacks import Callback
from paceline.training.setup.extra_losses import by_name


@dataclass(frozen=True)
class UserInputs:
    policy: Any = None
    dataset: Any = None
    held_out: Any = None
    callbacks: tuple[Callback, ...] = ()


def accept(config: TrainConfig, inputs: UserInputs) -> TrainConfig:
    """`config`, checked again since its fields may have been assigned, and with the given policy's settings."""
    if not isinstance(config, TrainConfig):
        raise UserError(
            f"train takes a TrainConfig first, not {type(config).__name__}. Pass a model as policy=."
        )
    for callback in inputs.callbacks:
        if not isinstance(callback, Callback):
            raise UserError(
                f"{callback!r} is no callback. Pass an instance of a subclass of paceline.Callback."
            )
        if stray := _hooks(type(callback)) - _hooks(Callback):
            raise UserError(
                f"{type(callback).__name__}.{min(stray)} would never be called. "
                f"Rename it: the hooks are {', '.join(sorted(_hooks(Callback)))}."
            )
    if inputs.held_out is not None and inputs.dataset is None:
        raise UserError("held_out= goes with dataset=. For a LeRobot dataset, set config.dataset.eval_split.")
    if inputs.policy is None:
        if type(config.policy) is PolicyConfig:
            raise UserError("There is no policy to train. Set config.policy, or pass a model as policy=.")
        policy = config.policy
    else:
        policy = _settings_of(inputs.policy, config.policy)
        if starts_ranks(config.nproc, config.max_restarts) and not config.save_checkpoint:
            raise UserError(
                "With nproc the weights come back in a checkpoint. Leave out save_checkpoint=False."
            )
    if not (policy.builtin or policy.runs_saved_pipelines):
        _check_savable(policy)
    if config.extra_losses and (inputs.policy is not None or not policy.builtin):
        raise UserError(
            "--extra_losses is for a built-in policy that Paceline builds from its settings. "
            "In a model of your own, add the loss to forward."
        )
    return by_name(replace(config, policy=policy))


def _hooks(cls: type) -> set[str]:
    return {name for name in dir(cls) if name.startswith("on_") and callable(getattr(cls, name))}


def _settings_of(model: Any, asked: PolicyConfig) -> PolicyConfig:
    own = getattr(model, "config", None)
    if not isinstance(own, PolicyConfig) or type(own) is PolicyConfig or own.type == "module":
        return with_module(asked, model)
    if asked not in (own, PolicyConfig()):
        raise UserError(f"This {type(model).__name__} has its own config. Leave out config.policy.")
    return own


def _check_savable(policy: PolicyConfig) -> None:
    """Now, and not when the first resume fails."""
    try:
        restored = decode(PolicyConfig, json.loads(json.dumps(encode(policy))))
    except (TypeError, UserError) as error:
        raise UserError(
            f"A checkpoint couldn't hold this {type(policy).__name__}: {error}\n"
            "Give its fields numbers, text, lists, dicts or dataclasses, as their annotations say."
        ) from error
    if restored.type != policy.type or restored.builtin:
        raise UserError(f"The type {policy.type!r} is taken. Give {type(policy).__name__} another, or none.")
