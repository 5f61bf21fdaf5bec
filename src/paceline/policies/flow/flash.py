"""Attention over padded keys without a mask, which FlashAttention doesn't take.

Its form for sequences of several lengths does the mask's job. Each sample becomes two sequences: its queries
with the keys that they see, and then its padding, which has no queries and so costs nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    order: Tensor  # (B × S,): each sample's visible keys, and then its others
    query_starts: Tensor  # (2 × B + 1,)
    key_starts: Tensor


def pack(visible: Tensor, tokens: int) -> Packing:
    """For `tokens` queries in each sample, which all see the keys that are `visible` (B, S)."""
    batch, keys = visible.shape
    sequences = torch.arange(2 * batch + 1, dtype=torch.int32, device=visible.device)
    key_starts = sequences // 2 * keys
    order = visible.byte().argsort(dim=1, descending=True, stable=True) + key_starts[1::2, None]
    key_starts[1::2] += visible.sum(dim=1, dtype=torch.int32)
    return Packing(order.flatten(), (sequences + 1) // 2 * tokens, key_starts)


def attend_packed(queries: Tensor, keys: Tensor, values: Tensor, packing: Packing) -> Tensor:
    """Queries (B, T, heads, D) over keys and values (B, S, kv_heads, D) -> (B, T, heads × D)."""
    batch, tokens = queries.shape[:2]
    packed = [each.flatten(0, 1).index_select(0, packing.order) for each in (keys, values)]
    starts = packing.query_starts, packing.key_starts
    return _kernel(queries.flatten(0, 1), *packed, *starts, tokens, keys.shape[1]).view(batch, tokens, -1)


def _kernel(*arguments: Tensor | int) -> Tensor:
    # Not torch's varlen_attn, which may hand the job to cuDNN, and imports the compiler.
    return torch.ops.aten._flash_attention_forward(
        *arguments, dropout_p=0.0, is_causal=False, return_debug_mask=False
    )[0]
