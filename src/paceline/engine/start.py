"""What `train` and `evaluate` both do before any rank starts."""

import os
import time
from pathlib import Path

from paceline.config.evaluation import EvalRunConfig
from paceline.config.train import TrainConfig


def quiet_torch() -> None:
    """Without this, torch's C++ warnings come from every rank, past the console."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def output_folder(config: TrainConfig | EvalRunConfig, command: str) -> Path:
    if config.output_dir:
        return Path(config.output_dir).expanduser()
    policy = config.policy.type.rpartition(":")[2]
    name = config.job_name or (f"{config.env.type}_{policy}" if config.env else policy)
    return Path("outputs", command, time.strftime("%Y-%m-%d/%H-%M-%S_") + name.replace("/", "_"))
