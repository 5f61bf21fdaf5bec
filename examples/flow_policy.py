"""A new policy: an MLP that turns noise into a chunk of actions by flow matching.

paceline train --policy.type=examples.flow_policy:FlowMLPConfig --dataset.root=DIR --policy.width=512
"""

from dataclasses import dataclass

import torch
from torch import nn

import paceline


@dataclass
class FlowMLPConfig(paceline.PolicyConfig):
    chunk_size: int = 16
    """Actions in each prediction."""
    n_action_steps: int = 8
    width: int = 256
    """Width of the hidden layers."""
    flow_steps: int = 10
    """Euler steps from noise to actions."""

    @property
    def vectors(self):
        return [key for key in self.input_features if key not in self.cameras]

    def windows(self):
        return paceline.Windows({**dict.fromkeys(self.vectors), "action": tuple(range(self.chunk_size))})

    def optimizer_preset(self):
        return paceline.OptimizerConfig(type="adamw", lr=1e-3)

    def build(self):
        return FlowMLP(self)


class FlowMLP(paceline.Policy):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.width
        self.chunk = (config.chunk_size, config.action_dim)
        size = config.chunk_size * config.action_dim
        observed = sum(config.input_features[key].shape[0] for key in config.vectors)
        self.embed, self.head = nn.Linear(observed + size + 1, width), nn.Linear(width, size)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(3)
        )

    def velocity(self, batch, actions, time):
        x = self.embed(torch.cat([*(batch[key] for key in self.config.vectors), actions.flatten(1), time], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).float().view_as(actions)

    def loss_draws(self):
        return {"noise": paceline.Draw("normal", self.chunk), "time": paceline.Draw("uniform", (1,))}

    def loss_terms(self):
        return {"loss": paceline.LossTerm(elements=self.config.action_dim, unpadded="action")}

    def forward(self, batch, draws):
        actions, noise, time = batch["action"], draws["noise"], draws["time"]
        error = self.velocity(batch, noise.lerp(actions, time[..., None]), time) - (actions - noise)
        return {"loss": (error.square() * ~batch["action_is_pad"][..., None]).sum()}

    def predict_draws(self):
        return {"noise": paceline.Draw("normal", self.chunk)}

    def predict(self, batch, draws):
        actions, steps = draws["noise"], self.config.flow_steps
        for step in range(steps):
            actions = (
                actions
                + self.velocity(batch, actions, actions.new_full((len(actions), 1), step / steps)) / steps
            )
        return actions

    def units(self):
        return list(self.blocks)
