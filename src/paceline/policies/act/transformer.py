"""DETR's transformer, in which positions enter the queries and keys of every layer. Tokens are (B, N, D)."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.act.config import ACTConfig


class Attention(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.heads = config.n_heads
        # Held as attributes so that, like layers, they can be replaced from outside.
        self.linear, self.scaled_dot_product_attention = F.linear, F.scaled_dot_product_attention
        self.qkv = nn.Linear(config.dim_model, 3 * config.dim_model)
        self.dropout = nn.Dropout(config.dropout)
        self.out = nn.Linear(config.dim_model, config.dim_model)
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.out.bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
        """Queries (B, N, D) over keys and values (B, S, D), of which `visible` (B, S) -> (B, N, D)."""
        projections = zip(
            (queries, keys, values), self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True
        )
        q, k, v = (  # (B, heads, N, D / heads)
            self.linear(x, weight, bias).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for x, weight, bias in projections
        )
        mask = None if visible is None else visible[:, None, None]
        mixed = self.scaled_dot_product_attention(q, k, v, mask, self.dropout.p if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.dim_model, config.dim_feedforward)
        self.activation = nn.ReLU() if config.feedforward_activation == "relu" else nn.GELU()
        self.dropout = nn.Dropout(config.dropout)
        self.down = nn.Linear(config.dim_feedforward, config.dim_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(self.activation(self.up(x))))


class Layer(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.dropout = nn.Dropout(config.dropout)

    def residual(self, x: Tensor, sublayer: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        update = sublayer(norm(x) if self.pre_norm else x)
        x = x[:, : update.shape[1]] + self.dropout(update)
        return x if self.pre_norm else norm(x)


class EncoderLayer(Layer):
    """With `outputs`, only that many leading tokens are computed, though they attend to all."""

    def __init__(self, config: ACTConfig, outputs: int | None) -> None:
        super().__init__(config)
        self.outputs = outputs
        self.attention = Attention(config)
        self.attention_norm = nn.LayerNorm(config.dim_model)
        self.feedforward = FeedForward(config)
        self.feedforward_norm = nn.LayerNorm(config.dim_model)

    def forward(self, tokens: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            placed = x + positions
            return self.attention(placed[:, : self.outputs], placed, x, visible)

        tokens = self.residual(tokens, attend, self.attention_norm)
        return self.residual(tokens, self.feedforward, self.feedforward_norm)


class DecoderLayer(Layer):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__(config)
        self.attention = Attention(config)
        self.attention_norm = nn.LayerNorm(config.dim_model)
        self.cross_attention = Attention(config)
        self.cross_attention_norm = nn.LayerNorm(config.dim_model)
        self.feedforward = FeedForward(config)
        self.feedforward_norm = nn.LayerNorm(config.dim_model)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Tensor, memory_positions: Tensor) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            placed = x + positions
            return self.attention(placed, placed, x)

        def cross_attend(x: Tensor) -> Tensor:
            return self.cross_attention(x + positions, memory + memory_positions, memory)

        tokens = self.residual(tokens, attend, self.attention_norm)
        tokens = self.residual(tokens, cross_attend, self.cross_attention_norm)
        return self.residual(tokens, self.feedforward, self.feedforward_norm)


class Stack(nn.Module):
    def __init__(self, layers: Iterable[Layer], norm: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def forward(self, tokens: Tensor, *context: Tensor | None) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, *context)
        return self.norm(tokens)


def encoder(config: ACTConfig, depth: int, outputs: int | None = None) -> Stack:
    layers = [EncoderLayer(config, outputs if index == depth - 1 else None) for index in range(depth)]
    return Stack(layers, nn.LayerNorm(config.dim_model) if config.pre_norm else nn.Identity())


def decoder(config: ACTConfig) -> Stack:
    return Stack(
        [DecoderLayer(config) for _ in range(config.n_decoder_layers)], nn.LayerNorm(config.dim_model)
    )


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(N,) -> (N, width): alternate sines and cosines, with periods from 2π to 10,000 × 2π."""
    channel = torch.arange(width, device=positions.device)
    angles = positions.double()[:, None] / 10_000 ** ((channel - channel % 2).double() / width)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos()).float()


def grid_sinusoids(rows: int, columns: int, width: int) -> Tensor:
    """(rows × columns, width): half the channels encode the row and half the column, each as an angle."""
    y, x = (
        sinusoids(torch.arange(1, count + 1).double() * 2 * torch.pi / (count + 1e-6), width // 2)
        for count in (rows, columns)
    )
    return torch.cat([y.repeat_interleave(columns, dim=0), x.repeat(rows, 1)], dim=1)
