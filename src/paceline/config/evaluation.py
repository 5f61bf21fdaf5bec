"""Simulators and rollouts."""

from dataclasses import dataclass


@dataclass
class EnvConfig:
    type: str = ""


@dataclass
class EvalConfig:
    n_episodes: int = 50
