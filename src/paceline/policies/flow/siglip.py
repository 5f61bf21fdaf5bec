"""The SigLIP vision tower of SmolVLM and PaliGemma. Tensors are named as in their published weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.flow.blocks import Projection


@dataclass(frozen=True)
class TowerShape:
    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    image_size: int
    eps: float = 1e-6


def letterbox(images: Tensor, size: int, *, centred: bool) -> Tensor:
    """Images (B, 3, H, W) in [0, 1] -> squares in [-1, 1], padded with black all round or at the top left."""
    height, width = images.shape[-2:]
    if (height, width) != (size, size):
        ratio = max(height, width) / size
        height, width = int(height / ratio), int(width / ratio)
        images = F.interpolate(images, (height, width), mode="bilinear")
        rows, columns = size - height, size - width
        top, left = (rows // 2, columns // 2) if centred else (rows, columns)
        images = F.pad(images, (left, columns - left, top, rows - top))
    return images * 2 - 1


class LayerNorm(nn.LayerNorm):
    """In fp32, whatever dtype its weights are kept in."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


class TowerLayer(nn.Module):
    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        width = shape.width
        self.heads = shape.heads
        self.layer_norm1 = LayerNorm(width, shape.eps)
        self.self_attn = nn.ModuleDict(
            {name: Projection(width, width) for name in ("q_proj", "k_proj", "v_proj", "out_proj")}
        )
        self.layer_norm2 = LayerNorm(width, shape.eps)
        self.mlp = nn.ModuleDict(
            {"fc1": Projection(width, shape.hidden), "fc2": Projection(shape.hidden, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.layer_norm1(x)
        query, key, value = (
            self.self_attn[name](normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.self_attn["out_proj"](attended.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.layer_norm2(x)), approximate="tanh"))


class Tower(nn.Module):
    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        self.shape = shape
        self.side = shape.image_size // shape.patch
        self.patch_embedding = nn.Conv2d(3, shape.width, shape.patch, stride=shape.patch)
        self.position_embedding = nn.Embedding(self.side**2, shape.width)
        nn.init.normal_(self.position_embedding.weight, std=0.02)
        self.layers = nn.ModuleList(TowerLayer(shape) for _ in range(shape.depth))
        self.post_layernorm = LayerNorm(shape.width, shape.eps)

    def forward(self, images: Tensor) -> Tensor:
        """Squares (N, 3, S, S) -> (N, patches, width)."""
        patches = self.patch_embedding(images)
        positions = self._positions(patches.shape[-1], images.device)
        x = (patches.flatten(2).transpose(1, 2).float() + self.position_embedding(positions)).contiguous()
        for layer in self.layers:
            x = layer(x)
        return self.post_layernorm(x)

    def _positions(self, side: int, device: torch.device) -> Tensor:
        """For each patch of a grid of any size, the cell of the trained grid that holds its corner."""
        cells = torch.arange(side, device=device)
        if side != self.side:
            # In fp32 rather than in integers, so that a corner on an edge falls where SmolVLM puts it.
            edges = torch.arange(1, self.side, device=device) / self.side
            cells = torch.bucketize(cells * (1 / side), edges, right=True)
        return (cells[:, None] * self.side + cells).flatten()
