"""A flow-matching MLP that uses Push-T's geometry. Its recipe is examples/pusht_flow.yaml.

With 206 demonstrations the data is the limit, so the model sees the block from the pusher and from the goal,
predicts moves rather than places, and trains on mirror images too. All lengths are pixels of the 512×512 table.
"""

from dataclasses import dataclass, field

import torch
from torch import nn

import paceline

PUSHER, BLOCK = "observation.state", "observation.environment_state"
TABLE, REACH, NEAR = 512, 50, 15
GOAL = [
    *([213.6, 213.6], [298.4, 298.4], [277.2, 319.6], [192.4, 234.8]),
    *([224.2, 266.6], [245.4, 287.8], [181.8, 351.5], [160.5, 330.2]),
]
MIRRORED_CORNERS = [1, 0, 3, 2, 5, 4, 7, 6]


@dataclass
class PushTFlowConfig(paceline.PolicyConfig):
    n_obs_steps: int = 2
    chunk_size: int = 16
    n_action_steps: int = 4
    width: int = 256
    depth: int = 3
    flow_steps: int = 10
    temperature: float = 0.1
    """The scale of the noise that a prediction starts from. Below 1 it favours the likelier moves."""
    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"STATE": "IDENTITY", "ENV": "IDENTITY", "ACTION": "IDENTITY"}
    )

    def windows(self):
        history = tuple(range(1 - self.n_obs_steps, 1))
        return paceline.Windows({PUSHER: history, BLOCK: history, "action": tuple(range(self.chunk_size))})

    def build(self):
        return PushTFlow(self)


def mirror(points):
    """Across the diagonal on which the goal's stem lies, which maps the task to itself."""
    return TABLE - points.flip(-1)


class PushTFlow(paceline.Policy):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.width
        self.chunk, size = (config.chunk_size, 2), 2 * config.chunk_size
        self.register_buffer("goal", torch.tensor(GOAL), persistent=False)
        self.embed = nn.Linear(66 + 18 * (config.n_obs_steps - 1) + size + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
            )
            for _ in range(config.depth)
        )
        self.head = nn.Linear(width, size)

    @staticmethod
    def points(batch):
        """(B, frames, 9, 2): the pusher, then the block's corners."""
        return torch.cat([batch[PUSHER], batch[BLOCK]], 2).unflatten(2, (9, 2))

    def describe(self, points):
        now = points[:, -1]
        pusher, corners = now[:, :1], now[:, 1:]
        views = [
            2 * now / TABLE - 1,
            (corners - pusher) / (2 * REACH),
            ((corners - pusher) / (2 * NEAR)).tanh(),
            ((corners - self.goal) / NEAR).tanh(),
            (now[:, None] - points[:, :-1]) / NEAR,
        ]
        return torch.cat([view.flatten(1) for view in views], 1)

    def velocity(self, seen, moves, time):
        x = self.embed(torch.cat([seen, moves.flatten(1), 4 * time - 2], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).float().view_as(moves)

    def loss_draws(self):
        uniform = paceline.Draw("uniform", (1,))
        return {"noise": paceline.Draw("normal", self.chunk), "time": uniform, "side": uniform}

    def loss_terms(self):
        return {"loss": paceline.LossTerm(elements=2, unpadded="action")}

    def forward(self, batch, draws):
        points, actions, noise, time = self.points(batch), batch["action"], draws["noise"], draws["time"]
        mirrored = draws["side"][..., None] < 0.5
        order = [0, *(1 + corner for corner in MIRRORED_CORNERS)]
        points = torch.where(mirrored[..., None], mirror(points)[:, :, order], points)
        moves = (torch.where(mirrored, mirror(actions), actions) - points[:, -1, :1]) / REACH
        error = self.velocity(self.describe(points), noise.lerp(moves, time[..., None]), time) - (
            moves - noise
        )
        return {"loss": (error.square() * ~batch["action_is_pad"][..., None]).sum()}

    def predict_draws(self):
        return {"noise": paceline.Draw("normal", self.chunk)}

    def predict(self, batch, draws):
        points, steps = self.points(batch), self.config.flow_steps
        seen, moves = self.describe(points), self.config.temperature * draws["noise"]
        for step in range(steps):
            moves = moves + self.velocity(seen, moves, moves.new_full((len(moves), 1), step / steps)) / steps
        return (points[:, -1, :1] + REACH * moves).clamp(0, TABLE)

    def units(self):
        return list(self.blocks)
