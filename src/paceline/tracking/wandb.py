"""Weights & Biases."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.tracking.naming import lasting_id, run_labels, sectioned

logger = logging.getLogger(__name__)

STEP = "train/steps"
MAX_TAG_LENGTH = 64


class WandbTracker:
    def __init__(self, config: TrainConfig, run_dir: Path, resumed_step: int) -> None:
        import wandb

        self._uploads_checkpoints = not config.wandb.disable_artifact
        labels = run_labels(config)
        self._run = wandb.init(
            id=lasting_id(run_dir, "wandb", config.wandb.run_id)[0],
            resume="allow",
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.job_name or run_dir.name,
            notes=config.wandb.notes,
            tags=[label[:MAX_TAG_LENGTH] for label in labels] if config.wandb.add_tags else None,
            mode=config.wandb.mode,
            dir=run_dir,
            config=encode(config),
            # Capturing the console would take the terminal away from the progress bar.
            settings=wandb.Settings(silent=True, console="off", save_code=False),
        )
        # W&B drops rows whose own step goes back, as after a resume. So ours is a metric, and the x-axis.
        self._run.define_metric("*", step_metric=STEP)
        self._artifact_name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{config.policy.type}-{self._run.id}")
        logger.info("W&B run: %s", self._run.dir if self._run.offline else self._run.url)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({STEP: step, **sectioned(metrics)})

    def log_video(self, step: int, path: Path) -> None:
        import wandb

        self._run.log({STEP: step, "eval/video": wandb.Video(str(path), format="mp4")})

    def log_checkpoint(self, step: int, pretrained_dir: Path) -> None:
        import wandb

        if self._uploads_checkpoints:
            artifact = wandb.Artifact(self._artifact_name, type="model", metadata={"step": step})
            artifact.add_dir(str(pretrained_dir))  # takes a copy, so the checkpoint may be pruned meanwhile
            self._run.log_artifact(artifact, aliases=["latest", f"step-{step}"])

    def close(self) -> None:
        self._run.finish()
