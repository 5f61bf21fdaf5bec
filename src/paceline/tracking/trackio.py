"""Trackio, on this machine unless an upload is asked for."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.tracking.naming import lasting_id, run_labels, sectioned

TRACKIO_REMOTES = ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL")
"""Trackio uploads to what these name, and has no argument that stops it."""


class TrackioTracker:
    def __init__(self, config: TrainConfig, run_dir: Path, resumed_step: int) -> None:
        import trackio

        self._settings = settings = config.trackio
        prefix = f"{config.job_name or run_dir.resolve().name}-"
        name, continued = lasting_id(run_dir, "trackio", settings.run_name, prefix)
        # Provenance is the source of the user's script.
        variables = {"TRACKIO_RECORD_PROVENANCE": os.getenv("TRACKIO_RECORD_PROVENANCE", "0")}
        with _environment(variables | dict.fromkeys(() if settings.uploads else TRACKIO_REMOTES)):
            self._run = trackio.init(
                project=settings.project,
                name=name,
                group="-".join(run_labels(config)),
                resume=settings.resume or ("allow" if continued else "never"),
                space_id=settings.space_id if settings.uploads else None,
                private=settings.private is not False,
                config=encode(config),
                capture_console=settings.capture_console,
                embed=False,
            )
        self._artifact_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(sectioned(metrics), step=step)

    def log_video(self, step: int, path: Path) -> None:
        import trackio

        self._run.log({"eval/video": trackio.Video(str(path))}, step=step)

    def log_checkpoint(self, step: int, pretrained_dir: Path) -> None:
        if not self._settings.disable_artifact:
            self._run.log_artifact(pretrained_dir, self._artifact_name, "model", aliases=[f"step-{step}"])

    def close(self) -> None:
        import trackio

        trackio.finish()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.getenv(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)
