"""Experiment trackers."""

from dataclasses import dataclass
from typing import Literal

from paceline.config.section import Section


@dataclass
class WandbConfig(Section):
    enable: bool = False
    """Log metrics, rollout videos and checkpoints to Weights & Biases."""
    disable_artifact: bool = False
    """Don't upload checkpoints."""
    project: str = "lerobot"
    """The project. The default is LeRobot's, so that new runs appear beside earlier ones."""
    entity: str | None = None
    """The user or team that owns the project."""
    notes: str | None = None
    """A description of the run."""
    run_id: str | None = None
    """The run to log to; by default a new one, which every resume continues."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """online, offline or disabled; by default what WANDB_MODE says, or online."""
    add_tags: bool = True
    """Tag the run with its policy, seed, dataset and simulator."""


@dataclass
class TensorBoardConfig(Section):
    enable: bool = False
    """Write metrics to tensorboard/ in the run's folder."""
