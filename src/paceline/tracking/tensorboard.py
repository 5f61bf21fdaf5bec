"""TensorBoard's event files."""

import json
from collections.abc import Mapping
from pathlib import Path

from paceline.config.serialization import encode
from paceline.config.train import TrainConfig


class TensorBoardTracker:
    def __init__(self, config: TrainConfig, run_dir: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be logged again; purge_step hides their first copies.
        first_new_step = resumed_step + 1 if resumed_step else 0
        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=first_new_step)
        settings = json.dumps(encode(config), indent=2)
        self._writer.add_text("config", f"```json\n{settings}\n```", first_new_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key if "/" in key else f"train/{key}", value, step)
        self._writer.flush()

    def log_video(self, step: int, path: Path) -> None:
        """TensorBoard can't play MP4."""

    def log_checkpoint(self, step: int, pretrained_dir: Path) -> None:
        """TensorBoard keeps no files."""

    def close(self) -> None:
        self._writer.close()
