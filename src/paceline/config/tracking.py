"""Experiment trackers."""

from dataclasses import dataclass
from typing import Literal

from paceline.config.fields.properties import Needs, flag
from paceline.config.fields.section import Section

_UPLOADS = Needs("trackio.push_to_hub", "Allow uploads", lambda on: on is not False, "never")


@dataclass
class TrackioConfig(Section, prefix="trackio."):
    enable: bool = False
    """Log metrics and rollout videos with Trackio. Typing a project, a run or a Space turns it on too."""
    project: str = "lerobot"
    """The project. The default is LeRobot's, so that new runs appear beside earlier ones."""
    run_name: str | None = flag(None, names_run=True)
    """The run's name; by default a new one, which every resume continues."""
    resume: Literal["allow", "must", "never"] | None = flag(None, names_run=True)
    """Whether to continue an earlier Trackio run of that name; by default only this folder's own."""
    space_id: str | None = flag(None, _UPLOADS)
    """The Hugging Face Space to upload to, which is created if need be. Without one, logs stay local."""
    push_to_hub: bool | None = flag(None, neutral=False)
    """Upload; by default only to a space_id. True also obeys TRACKIO_SPACE_ID and TRACKIO_SERVER_URL."""
    private: bool | None = flag(None, _UPLOADS)
    """False makes a new Space public."""
    capture_console: bool = True
    """Keep what the run prints with it."""
    disable_artifact: bool = True
    """False gives Trackio a copy of each checkpoint."""

    @property
    def uploads(self) -> bool:
        return bool(self.space_id) if self.push_to_hub is None else self.push_to_hub


@dataclass
class WandbConfig(Section, prefix="wandb."):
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
    run_id: str | None = flag(None, names_run=True)
    """The run to log to; by default a new one, which every resume continues."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """online, offline or disabled; by default what WANDB_MODE says, or online."""
    add_tags: bool = True
    """Tag the run with its policy, seed, dataset and simulator."""


@dataclass
class TensorBoardConfig(Section, prefix="tensorboard."):
    enable: bool = False
    """Write metrics to tensorboard/ in the run's folder."""
