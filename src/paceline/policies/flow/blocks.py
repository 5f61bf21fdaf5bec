"""A decoder block of the Llama or Gemma kind, in two halves, so that two streams can share the attention."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.flow.flash import Packing, attend_packed, pack

ROPE_BASE = 10_000  # also for SmolVLA, which ignores the base in its backbone's config


@dataclass(frozen=True)
class BlockShape:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    gemma: bool
    """Norms multiply by 1 + weight and the gate is a GELU; otherwise, by the weight and a SiLU."""
    adaptive: bool = False
    """The norms take their scale and shift, and the residuals a gate, from a condition."""


class Span(NamedTuple):
    """Where a run of T tokens stands in the sequence, and which of the S keys it may see."""

    cos: Tensor  # (B, T, 1, head_dim / 2)
    sin: Tensor
    visible: Tensor  # (B, 1, 1 or T × heads / kv_heads, S)
    needed: Tensor | None = None  # (B, T): the tokens whose output matters, if not all
    packing: Packing | None = None  # `visible` once more, for FlashAttention


def make_span(shape: BlockShape, positions: Tensor, visible: Tensor, flash: bool = False) -> Span:
    """From positions (B, T), and a boolean mask (B, T, S), or (B, 1, S) where all tokens see the same."""
    exponents = torch.arange(0, shape.head_dim, 2, device=positions.device) / shape.head_dim
    angles = positions[:, :, None, None] / ROPE_BASE**exponents
    # For one query, the kernel has a shortcut that takes no empty sequence.
    packs = flash and visible.shape[1] == 1 < positions.shape[1]
    packing = pack(visible[:, 0], positions.shape[1]) if packs else None
    if visible.shape[1] > 1:
        visible = visible.repeat_interleave(shape.heads // shape.kv_heads, dim=1)
    return Span(angles.cos(), angles.sin(), visible[:, None], packing=packing)


def rotate(x: Tensor, span: Span) -> Tensor:
    """Rotary positions, in fp32, for (B, T, heads, head_dim)."""
    first, second = x.chunk(2, dim=-1)
    halves = first * span.cos - second * span.sin, second * span.cos + first * span.sin
    return torch.cat(halves, dim=-1).to(x.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, span: Span) -> Tensor:
    """Queries (B, T, heads, D) over keys and values (B, S, kv_heads, D) -> (B, T, heads × D).

    Under a mask, the heads that share a key are laid along the token axis. So the memory-efficient kernel
    takes the grouped attention, and no key is copied.
    """
    if span.packing is not None and queries.dtype != torch.float32:
        return attend_packed(queries, keys, values, span.packing)
    batch, tokens, _, dim = queries.shape
    kv_heads = keys.shape[2]
    grouped = queries.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(batch, kv_heads, -1, dim)
    attended = F.scaled_dot_product_attention(
        grouped, keys.transpose(1, 2), values.transpose(1, 2), span.visible
    )
    return attended.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2)


def flash_agrees(shape: BlockShape, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this GPU has FlashAttention for these heads, and gets the masked form's values and gradients."""
    generator, length = torch.Generator().manual_seed(0), 160
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    numbers = torch.randn(2, length, sum(heads), shape.head_dim, generator=generator, device="cpu")
    visible = (torch.rand(2, 1, length, generator=generator, device="cpu") < 0.7).to(device)
    visible[0] = True  # one sample has no padding

    def outcome(flash: bool) -> list[Tensor]:
        inputs = [each.to(device, dtype).contiguous().requires_grad_() for each in numbers.split(heads, 2)]
        attended = attend(*inputs, make_span(shape, visible[:, 0].long(), visible, flash))  # type: ignore[call-arg]
        gradients = torch.autograd.grad(attended, inputs, attended.detach())
        return [each.detach().cpu().float() for each in (attended, *gradients)]

    try:
        pairs = zip(outcome(True), outcome(False), strict=True)
        return all((ours - masked).norm() <= 0.03 * masked.norm() for ours, masked in pairs)
    except RuntimeError:  # GPUs before Ampere, and builds of torch without the kernel
        return False


class Projection(nn.Linear):
    """A linear layer that starts as those of a transformer usually do."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(nn.Module):
    """In fp32, whatever dtype its weights are kept in. Also returns the gate of the residual, if any."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.shape = shape
        if shape.adaptive:
            self.dense = nn.Linear(shape.width, 3 * shape.width)
            nn.init.zeros_(self.dense.weight)
        else:
            self.weight = nn.Parameter(torch.full((shape.width,), 0.0 if shape.gemma else 1.0))

    def forward(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.shape.adaptive:
            scale, shift, gate = self.dense(condition).float()[:, None].chunk(3, dim=-1)
            return F.rms_norm(x, x.shape[-1:], eps=self.shape.eps) * (1 + scale) + shift, gate
        weight = 1 + self.weight.float() if self.shape.gemma else self.weight.float()
        return F.rms_norm(x, x.shape[-1:], weight, self.shape.eps), None


class Block(nn.Module):
    """Tensors are named as in published Llama and Gemma weights. The residual stream stays in fp32."""

    def __init__(self, shape: BlockShape, *, crosses: bool = False) -> None:
        """A block that `crosses` makes its keys and values from another block's, not from its own tokens."""
        super().__init__()
        self.shape = shape
        width, query_width = shape.width, shape.heads * shape.head_dim
        key_width = shape.kv_heads * shape.head_dim
        key_layer, key_source = (nn.Linear, key_width) if crosses else (Projection, width)
        self.input_layernorm = RMSNorm(shape)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": Projection(width, query_width, bias=False),
                "k_proj": key_layer(key_source, key_width, bias=False),
                "v_proj": key_layer(key_source, key_width, bias=False),
                "o_proj": Projection(query_width, width, bias=False),
            }
        )
        self.post_attention_layernorm = RMSNorm(shape)
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": Projection(width, shape.hidden, bias=False),
                "up_proj": Projection(width, shape.hidden, bias=False),
                "down_proj": Projection(shape.hidden, width, bias=False),
            }
        )

    def project(self, name: str, x: Tensor) -> Tensor:
        """(B, T, width) -> (B, T, heads, head_dim), through q_proj, k_proj or v_proj."""
        return self.self_attn[name](x).unflatten(-1, (-1, self.shape.head_dim))

    def finish(self, x: Tensor, attended: Tensor, gate: Tensor | None, condition: Tensor | None) -> Tensor:
        """All that follows the attention: both residuals and the feed-forward network."""
        x = _add(x, self.self_attn["o_proj"](attended), gate)
        normed, gate = self.post_attention_layernorm(x, condition)
        opening = self.mlp["gate_proj"](normed)
        opening = F.gelu(opening, approximate="tanh") if self.shape.gemma else F.silu(opening)
        return _add(x, self.mlp["down_proj"](opening * self.mlp["up_proj"](normed)), gate)


def _add(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    return x + (update if gate is None else update * gate)
