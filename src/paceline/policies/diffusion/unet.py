"""The denoiser: a U-Net over time, conditioned through FiLM (Perez et al., 2018). Features are (B, C, T)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.policies.diffusion.config import FINAL_GROUPS, DiffusionConfig
from paceline.policies.precision import Head


class LevelEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        pairs = width // 2
        frequencies = (torch.arange(pairs) * -(math.log(10_000) / (pairs - 1))).exp()
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.up = nn.Linear(width, 4 * width)
        self.mish = nn.Mish()
        self.down = nn.Linear(4 * width, width)

    def forward(self, levels: Tensor) -> Tensor:
        angles = levels[:, None] * self.frequencies  # (B, width / 2)
        return self.down(self.mish(self.up(torch.cat([angles.sin(), angles.cos()], dim=1))))


class ConvBlock(nn.Module):
    def __init__(self, config: DiffusionConfig, channels_in: int, channels: int, groups: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels_in, channels, config.kernel_size, padding=config.kernel_size // 2)
        self.norm = nn.GroupNorm(groups, channels)
        self.mish = nn.Mish()

    def forward(self, x: Tensor) -> Tensor:
        return self.mish(self.norm(self.conv(x)))


class ResidualBlock(nn.Module):
    def __init__(self, config: DiffusionConfig, channels_in: int, channels: int) -> None:
        super().__init__()
        self.scales = config.use_film_scale_modulation
        condition = config.diffusion_step_embed_dim + config.n_obs_steps * sum(
            config.condition_widths().values()
        )
        self.first = ConvBlock(config, channels_in, channels, config.n_groups)
        self.film = nn.Linear(condition, 2 * channels if self.scales else channels)
        self.second = ConvBlock(config, channels, channels, config.n_groups)
        self.shortcut = nn.Identity() if channels_in == channels else nn.Conv1d(channels_in, channels, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden, film = self.first(x), self.film(condition)[..., None]  # (B, C or 2 × C, 1)
        if self.scales:
            scale, shift = film.chunk(2, dim=1)
            hidden = torch.addcmul(shift, scale, hidden)
        else:
            hidden = hidden + film
        return self.second(hidden) + self.shortcut(x)


class Stage(nn.Module):
    def __init__(self, config: DiffusionConfig, channels_in: int, channels: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            ResidualBlock(config, width, channels) for width in (channels_in, channels)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


class UNet(nn.Module):
    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        dims = config.down_dims
        self.level_embedding = LevelEmbedding(config.diffusion_step_embed_dim)
        self.mish = nn.Mish()
        self.down = nn.ModuleList(Stage(config, *pair) for pair in pairwise((config.action_dim, *dims)))
        self.halve = nn.ModuleList(nn.Conv1d(dim, dim, 3, stride=2, padding=1) for dim in dims[:-1])
        self.middle = Stage(config, dims[-1], dims[-1])
        self.up = nn.ModuleList(Stage(config, 2 * deep, dim) for deep, dim in pairwise(reversed(dims)))
        self.double_up = nn.ModuleList(
            nn.ConvTranspose1d(dim, dim, 4, stride=2, padding=1) for dim in reversed(dims[:-1])
        )
        self.final = ConvBlock(config, dims[0], dims[0], FINAL_GROUPS)
        self.head = Head(dims[0], config.action_dim)

    def forward(self, actions: Tensor, levels: Tensor, observed: Tensor) -> Tensor:
        """Noisy actions (B, T, A), their noise levels (B,) and the observation (B, D) -> (B, T, A)."""
        condition = self.mish(torch.cat([self.level_embedding(levels), observed], dim=1))
        x = self.down[0](actions.mT, condition)  # (B, C, T)
        skips = []  # as in the paper's code, the shallowest level has none
        for halve, stage in zip(self.halve, self.down[1:], strict=True):
            x = stage(halve(x), condition)  # T halves
            skips.append(x)
        x = self.middle(x, condition)
        for stage, double in zip(self.up, self.double_up, strict=True):
            # Joined channels-last, as the actions come: the layout decides a CPU's speed and rounding.
            x = torch.cat([x.mT, skips.pop().mT], dim=2).mT  # (B, 2 × C, T)
            x = double(stage(x, condition))  # T doubles
        return self.head(self.final(x).mT)

    def units(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, ResidualBlock)]
