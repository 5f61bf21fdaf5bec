"""Which data to train on, and how to read it."""

from dataclasses import dataclass


@dataclass
class DatasetConfig:
    repo_id: str | None = None
    root: str | None = None
    episodes: list[int] | None = None
    eval_split: float = 0.0
