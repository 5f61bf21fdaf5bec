"""What a newcomer might pass."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paceline

ROOT = Path(__file__).parents[2]
FLOW = "examples.flow_policy:FlowMLPConfig"


def settings(folder, **changes):
    defaults = {"steps": 6, "log_freq": 1, "global_batch_size": 8, "num_workers": 0}
    defaults["optimizer"] = paceline.OptimizerConfig(type="sgd", lr=0.05, momentum=0.9)
    return paceline.TrainConfig(output_dir=str(folder), **defaults | changes)


class Pairs:
    """Augments with all three global generators."""

    def __init__(self, size=20, noise=0.1):
        self.x, self.noise = torch.linspace(-2, 2, size * 4).view(size, 4).cos(), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.randn(4) + random.random() + np.random.rand()
        return self.x[index] + self.noise * jitter, self.x[index, :2] * 2


class Net(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(1))
        self.first, self.middle, self.last = nn.Linear(4, 8), nn.Sequential(*middle), nn.Linear(8, 2)

    def forward(self, x, y):
        return (self.gain * self.last(self.middle(self.first(x).tanh())) - y).square().mean()

    def units(self):
        return [self.first, self.last]


class Restless(nn.Module):
    """Has a running buffer, an infinite one and tied weights, and draws noise of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        torch.manual_seed(1)
        self.one, self.two = nn.Linear(8, 8), nn.Linear(8, 8)
        self.two.weight = self.one.weight

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return self.two(self.one(x - self.centre)) + 0.01 * (
            torch.randn_like(x) + np.random.rand() * self.training
        )


def restless_net():
    return Net(nn.BatchNorm1d(8), nn.Dropout(0.2), Restless())
