"""Paceline trains and evaluates robot policies on one process or many.

The names here are the public API. They load on first use, so that importing the package imports no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.compat.pretrained import load_config as load_config
    from paceline.config.capabilities import Capabilities as Capabilities
    from paceline.config.dataset import DatasetConfig as DatasetConfig
    from paceline.config.evaluation import EnvConfig as EnvConfig
    from paceline.config.evaluation import EvalRunConfig as EvalRunConfig
    from paceline.config.evaluation import HeldOutConfig as HeldOutConfig
    from paceline.config.finetune import PeftConfig as PeftConfig
    from paceline.config.optimizer import OptimizerConfig as OptimizerConfig
    from paceline.config.optimizer import SchedulerConfig as SchedulerConfig
    from paceline.config.policy import PolicyConfig as PolicyConfig
    from paceline.config.train import TrainConfig as TrainConfig
    from paceline.deploy.serve.config import ServeConfig as ServeConfig
    from paceline.deploy.serve.server import serve as serve
    from paceline.envs.interface import EpisodeStart as EpisodeStart
    from paceline.envs.interface import Outcome as Outcome
    from paceline.envs.interface import Simulator as Simulator
    from paceline.envs.interface import SimulatorSpec as SimulatorSpec
    from paceline.envs.interface import Task as Task
    from paceline.errors import PacelineError as PacelineError
    from paceline.errors import UserError as UserError
    from paceline.eval.run import evaluate as evaluate
    from paceline.features import Feature as Feature
    from paceline.features import FeatureType as FeatureType
    from paceline.features import Windows as Windows
    from paceline.inference.agent import Agent as Agent
    from paceline.inference.async_agent import AsyncAgent as AsyncAgent
    from paceline.inference.loading import load_policy as load_policy
    from paceline.inference.served import ServedConfig as ServedConfig
    from paceline.policies.act.config import ACTConfig as ACTConfig
    from paceline.policies.diffusion.config import DiffusionConfig as DiffusionConfig
    from paceline.policies.interface import LossTerm as LossTerm
    from paceline.policies.interface import Policy as Policy
    from paceline.policies.pi0.config import Pi0Config as Pi0Config
    from paceline.policies.pi0.config import Pi05Config as Pi05Config
    from paceline.policies.smolvla.config import SmolVLAConfig as SmolVLAConfig
    from paceline.rng import Draw as Draw
    from paceline.training.callbacks import Callback as Callback
    from paceline.training.callbacks import RunState as RunState
    from paceline.training.run import train as train

_HOMES = {
    "ACTConfig": "policies.act.config",
    "Agent": "inference.agent",
    "AsyncAgent": "inference.async_agent",
    "Callback": "training.callbacks",
    "Capabilities": "config.capabilities",
    "DatasetConfig": "config.dataset",
    "DiffusionConfig": "policies.diffusion.config",
    "Draw": "rng",
    "EnvConfig": "config.evaluation",
    "EpisodeStart": "envs.interface",
    "EvalRunConfig": "config.evaluation",
    "HeldOutConfig": "config.evaluation",
    "Feature": "features",
    "FeatureType": "features",
    "LossTerm": "policies.interface",
    "OptimizerConfig": "config.optimizer",
    "Outcome": "envs.interface",
    "PacelineError": "errors",
    "PeftConfig": "config.finetune",
    "Pi05Config": "policies.pi0.config",
    "Pi0Config": "policies.pi0.config",
    "Policy": "policies.interface",
    "PolicyConfig": "config.policy",
    "RunState": "training.callbacks",
    "SchedulerConfig": "config.optimizer",
    "ServeConfig": "deploy.serve.config",
    "ServedConfig": "inference.served",
    "Simulator": "envs.interface",
    "SimulatorSpec": "envs.interface",
    "SmolVLAConfig": "policies.smolvla.config",
    "Task": "envs.interface",
    "TrainConfig": "config.train",
    "UserError": "errors",
    "Windows": "features",
    "evaluate": "eval.run",
    "load_config": "compat.pretrained",
    "load_policy": "inference.loading",
    "serve": "deploy.serve.server",
    "train": "training.run",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paceline.{_HOMES[name]}"), name)
