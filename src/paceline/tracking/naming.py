"""What a run and its metrics are called in W&B and Trackio."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from paceline.config.train import TrainConfig


def lasting_id(run_dir: Path, tracker: str, chosen: str | None, prefix: str = "") -> tuple[str, bool]:
    """The id that every resume logs to, and whether one has before. A copy of a run gets one of its own."""
    file, home = run_dir / tracker / "run_id", run_dir / tracker / "run_folder"
    known = _read(file)
    if origin := _read(home):
        original = Path(origin, tracker, file.name)
        if known and _read(original) == known and not run_dir.samefile(origin):
            known = ""
    run_id = chosen or known or prefix + secrets.token_hex(4)
    file.parent.mkdir(parents=True, exist_ok=True)
    for path, text in ((file, run_id), (home, str(run_dir.resolve()))):
        path.unlink(missing_ok=True)  # a copy may be made of links to the original's files
        path.write_text(text)
    return run_id, run_id == known


def run_labels(config: TrainConfig) -> list[str]:
    """The same as LeRobot's, so that saved filters find these runs."""
    dataset = config.dataset.repo_id or (config.dataset.root and Path(config.dataset.root).name)
    values = {
        "policy": config.policy.type,
        "seed": config.seed,
        "dataset": dataset,
        "env": config.env and config.env.type,
    }
    return [f"{name}:{value}" for name, value in values.items() if value is not None]


def sectioned(metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        key if key.startswith(("eval/", "val/", "time/")) else f"train/{key}": value
        for key, value in metrics.items()
    }


def _read(file: Path) -> str:
    return file.read_text().strip() if os.access(file, os.R_OK) else ""
