"""Experiment trackers."""

from dataclasses import dataclass


@dataclass
class WandbConfig:
    enable: bool = False


@dataclass
class TensorBoardConfig:
    enable: bool = False
