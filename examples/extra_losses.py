"""Extra losses for any built-in policy. From the clone:

paceline train --policy.type=act --dataset.root=my_dataset --extra_losses='{examples.extra_losses:smoothness: 0.1}'
"""

from torch import nn


def smoothness(batch, actions, features):
    """The squared steps between a chunk's actions, as far as they lie inside the episode."""
    padded = batch["action_is_pad"]
    outside = padded[:, 1:] | padded[:, :-1]
    return actions.diff(dim=1).square().mean(2).masked_fill(outside, 0).mean(1)


class FirstAction(nn.Module):
    """A head that trains the features to tell the chunk's first action by themselves."""

    def __init__(self, config, width):
        super().__init__()
        self.head = nn.Linear(width, config.action_dim)

    def forward(self, batch, actions, features):
        return (self.head(features.mean(1)) - batch["action"][:, 0]).square().mean(1)
