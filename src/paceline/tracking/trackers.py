"""The experiment trackers of a run, behind one object whose failures never stop training."""

import logging
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.tracking.tensorboard import TensorBoardTracker
from paceline.tracking.trackio import TRACKIO_REMOTES, TrackioTracker
from paceline.tracking.wandb import WandbTracker

logger = logging.getLogger(__name__)


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def log_video(self, step: int, path: Path) -> None: ...
    def log_checkpoint(self, step: int, pretrained_dir: Path) -> None: ...
    def close(self) -> None: ...


_TRACKERS: dict[str, Callable[[TrainConfig, Path, int], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "trackio": TrackioTracker,
    "wandb": WandbTracker,
}


class Trackers:
    def __init__(self, trackers: Mapping[str, Tracker]) -> None:
        self._trackers = dict(trackers)
        self._reported: set[tuple[str, str]] = set()

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        numbers = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        self._each("log metrics", lambda tracker: tracker.log(step, numbers))

    def log_video(self, step: int, path: Path) -> None:
        self._each("log a video", lambda tracker: tracker.log_video(step, path))

    def log_checkpoint(self, step: int, pretrained_dir: Path) -> None:
        self._each("log a checkpoint", lambda tracker: tracker.log_checkpoint(step, pretrained_dir))

    def close(self) -> None:
        self._each("close", lambda tracker: tracker.close())
        self._trackers = {}

    def _each(self, action: str, call: Callable[[Tracker], None]) -> None:
        for name, tracker in self._trackers.items():
            try:
                call(tracker)
            except Exception as error:  # it is tried again next time, since most failures are a network's
                if (name, action) not in self._reported:
                    self._reported.add((name, action))
                    logger.warning("%s failed to %s, and training goes on: %s", name, action, _brief(error))


def check_trackers(config: TrainConfig) -> list[str]:
    """The names of those that are enabled. A missing package is refused."""
    enabled = [name for name in _TRACKERS if getattr(config, name).enable]
    for name in enabled:
        if find_spec(name) is None:
            raise UserError(
                f"--{name}.enable=true needs the {name} package. Run: pip install 'paceline[{name}]'"
            )
    trackio = config.trackio
    if trackio.enable and trackio.uploads and not (trackio.space_id or any(map(os.getenv, TRACKIO_REMOTES))):
        raise UserError("--trackio.push_to_hub=true needs a Space. Add --trackio.space_id=OWNER/NAME.")
    return enabled


def open_trackers(config: TrainConfig, run_dir: Path, resumed_step: int) -> Trackers:
    """For rank 0; `resumed_step` is 0 in a new run. One that fails to start gets a warning."""
    trackers = {}
    for name in check_trackers(config):
        try:
            trackers[name] = _TRACKERS[name](config, run_dir, resumed_step)
        except Exception as error:
            logger.warning("%s failed to start, and training goes on without it: %s", name, _brief(error))
    return Trackers(trackers)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
