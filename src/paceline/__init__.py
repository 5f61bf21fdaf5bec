"""Paceline trains and evaluates robot policies on one process or many.

The names here are the public API. They load on first use, so that importing the package imports no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.config.dataset import DatasetConfig
    from paceline.config.train import TrainConfig
    from paceline.engine.run import train
    from paceline.errors import PacelineError, UserError
    from paceline.policies.act.config import ACTConfig
    from paceline.policies.diffusion.config import DiffusionConfig

__all__ = [
    "ACTConfig",
    "DatasetConfig",
    "DiffusionConfig",
    "PacelineError",
    "TrainConfig",
    "UserError",
    "train",
]

_HOMES = {
    "ACTConfig": "policies.act.config",
    "DatasetConfig": "config.dataset",
    "DiffusionConfig": "policies.diffusion.config",
    "PacelineError": "errors",
    "TrainConfig": "config.train",
    "UserError": "errors",
    "train": "engine.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paceline.{_HOMES[name]}"), name)
