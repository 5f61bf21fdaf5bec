"""From --extra_losses to the functions and modules that it names."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from paceline.config.registry import import_named
from paceline.config.serialization import decode
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.features import FeatureType, Windows

if TYPE_CHECKING:
    from paceline.data.interface import Dataset


def by_name(config: TrainConfig) -> TrainConfig:
    """With names in place of the functions and classes that Python code gave, since a checkpoint holds names."""
    if not config.extra_losses:
        return config
    weights: dict = {}
    given = dict(config.given_losses or {})
    for loss, weight in config.extra_losses.items():
        path = loss
        if not isinstance(loss, str):
            if not (callable(loss) and hasattr(loss, "__qualname__")):
                raise UserError(
                    f"extra_losses has an instance of {type(loss).__name__}. Give a function, a subclass of "
                    "nn.Module, or the name of one."
                )
            given[path := f"{loss.__module__}:{loss.__qualname__}"] = loss
        if _term(path) in map(_term, weights):
            raise UserError(f"Two extra losses are named {_term(path)}. Rename one.")
        weights[path] = decode(float, weight, f"extra_losses.{path}")
    return replace(config, extra_losses=weights, given_losses=given)


def add_extra_losses(policy: Any, config: TrainConfig) -> None:
    import torch

    for name, loss, weight in _losses(config):
        if name in ("loss", *policy.loss_terms()) or hasattr(policy.extra_losses, name):
            raise UserError(f"The name of the extra loss {name} is taken. Rename it.")
        if isinstance(loss, type):
            # Seeded apart, since a policy that is built without values leaves the generator in another state.
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(zlib.crc32(f"{config.seed}/{name}".encode()))
                loss = loss(policy.config, policy.extra_losses.width)
        policy.extra_losses.add(name, loss, weight)


def training_windows(config: TrainConfig, dataset: "Dataset") -> Windows:
    """What the policy reads, and the labels that the extra losses do."""
    windows = config.policy.windows()
    offsets = dict(windows.offsets)
    labels = [
        key
        for key, feature in dataset.features.items()
        if key not in offsets and feature.type is not FeatureType.VISUAL
    ]
    for name, loss, _ in _losses(config):
        for key in getattr(loss, "reads", ()):
            if key not in labels:
                raise UserError(
                    f"The extra loss {name} reads {key!r}. List only vectors of the data that the policy doesn't "
                    f"read itself: {', '.join(labels) or 'there are none'}."
                )
            offsets[key] = None
    return replace(windows, offsets=offsets)


def _losses(config: TrainConfig) -> Iterator[tuple[str, Any, float]]:
    for path, weight in config.extra_losses.items():
        try:
            loss = (config.given_losses or {}).get(path) or import_named(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"The extra loss {path} can't be imported: {error}. "
                "Name it as package.module:name, installed or under the working directory."
            ) from error
        if not callable(loss):
            raise UserError(
                f"The extra loss {path} is no function or class. Name one as package.module:name."
            )
        yield _term(path), loss, weight


def _term(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]
