"""A plug-in as its author writes it, with public names only. Its rewards tell which episode it was given."""

import os

import numpy as np

import paceline
from paceline import Feature, FeatureType, Task


class Suite(paceline.Simulator):
    settings = ("task",)

    def __init__(self, config):
        tasks = [Task("push", 3, "Push it."), Task("lift", 5, "Lift it.", group="hard", id=7)]
        self.spec = paceline.SimulatorSpec(
            tasks=[task for task in tasks if config.task in (None, task.name)],
            features={
                "observation.state": Feature(FeatureType.STATE, (2,)),
                "observation.environment_state": Feature(FeatureType.ENV, (6,)),
                "action": Feature(FeatureType.ACTION, (2,)),
            },
        )

    def reset(self, start):
        self.start, self.position = start, np.random.default_rng(start.seed).normal(size=2)
        if folder := os.environ.get("SUITE_NOTES"):
            with open(f"{folder}/{os.getppid()}-{os.getpid()}", "a") as note:  # noqa: PTH123
                print(start.task, start.number, file=note)

    def step(self, action):
        self.position = self.position + action
        reward = 100 * self.start.in_training + 10 * self.start.task + self.start.number
        solved = self.start.task == 0 or self.start.number == 0
        return paceline.Outcome(reward + 0.1 * np.tanh(self.position.sum()), False, solved)

    def observe(self, keys):
        return {key: np.resize(self.position, self.spec.features[key].shape) for key in keys}

    def film(self):
        return np.zeros((16, 16, 3), np.uint8)
