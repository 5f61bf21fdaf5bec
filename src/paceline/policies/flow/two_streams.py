"""The transformer in which a vision-language model's tokens and an action expert's share each attention.

The sequence is [context…, suffix]. The VLM runs the context, which is one or more runs of tokens, and the
expert runs the suffix. No run sees a later one. So each can be computed by itself, from the keys and values
of those before it: a frozen prefix then leaves nothing for the backward pass, and can be remembered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from paceline.policies.flow.blocks import Block, BlockShape, Span, attend, make_span, rotate

Memory = tuple[Tensor, Tensor]
"""One layer's rotated keys and its values, each (B, S, kv_heads, head_dim)."""


class TwoStreamLayer(nn.Module):
    def __init__(self, vlm: BlockShape, expert: BlockShape, *, crosses: bool, last: bool) -> None:
        """If the layer `crosses`, the suffix attends to the context alone, through its own projections."""
        super().__init__()
        self.crosses, self.last = crosses, last
        self.vlm = Block(vlm)
        self.expert = Block(expert, crosses=crosses)
        self.update_tokens = update_tokens  # an attribute so that it can be replaced from outside

    def forward(
        self,
        memory: Memory | None,
        context: list[Tensor],
        context_spans: list[Span],
        suffix: Tensor | None,
        suffix_span: Span | None,
        condition: Tensor | None,
    ) -> tuple[Memory, list[Tensor], Tensor | None]:
        """The memory with the context added to it, and both streams after this layer."""
        outputs = []
        for x, span in zip(context, context_spans, strict=True):
            normed, _ = self.vlm.input_layernorm(x, None)
            memory = _extend(memory, self.vlm, normed, span)
            if not self.last:
                attended = attend(rotate(self.vlm.project("q_proj", normed), span), *memory, span)
                outputs.append(self.vlm.finish(x, attended, None, None))
        assert memory is not None
        if suffix is not None and suffix_span is not None:
            suffix = self._run_expert(memory, suffix, suffix_span, condition)
        return memory, outputs, suffix

    def _run_expert(self, memory: Memory, x: Tensor, span: Span, condition: Tensor | None) -> Tensor:
        expert = self.expert
        normed, gate = expert.input_layernorm(x, condition)
        if self.crosses:
            keys = expert.project("k_proj", memory[0].flatten(2))
            values = expert.project("v_proj", memory[1].flatten(2))
        else:
            keys, values = _extend(memory, expert, normed, span)
        attended = attend(rotate(expert.project("q_proj", normed), span), keys, values, span)
        finish = partial(expert.finish, gate=gate, condition=condition)
        # A condition is a sample's, not a token's.
        return self.update_tokens(finish, x, attended, span.needed if condition is None else None)


def update_tokens(
    update: Callable[..., Tensor], x: Tensor, attended: Tensor, needed: Tensor | None
) -> Tensor:
    """Work on each token by itself. Only the `needed` ones (B, T) have to come out right."""
    return update(x, attended)


def _extend(memory: Memory | None, block: Block, normed: Tensor, span: Span) -> Memory:
    keys, values = rotate(block.project("k_proj", normed), span), block.project("v_proj", normed)
    if memory is None:
        return keys, values
    return torch.cat([memory[0], keys], dim=1), torch.cat([memory[1], values], dim=1)


class TwoStreams(nn.ModuleList):
    def __init__(self, vlm: BlockShape, expert: BlockShape, crosses: Sequence[bool]) -> None:
        super().__init__(
            TwoStreamLayer(vlm, expert, crosses=cross, last=index == len(crosses) - 1)
            for index, cross in enumerate(crosses)
        )
        self.shape = vlm
        self.crosses = tuple(crosses)
        self.flash = False
        """Whether a run whose tokens all see the same keys goes through FlashAttention."""

    @property
    def vlm_blocks(self) -> list[Block]:
        return [cast(TwoStreamLayer, layer).vlm for layer in self]

    def run(
        self,
        valid: Tensor,
        memories: Sequence[Memory] | None,
        context: list[Tensor],
        suffix: Tensor | None = None,
        suffix_sees: Tensor | None = None,
        condition: Tensor | None = None,
        needed: Tensor | None = None,
    ) -> tuple[list[Memory], Tensor | None]:
        """Each layer's memory of the whole context, and the suffix after the last layer.

        `valid` (B, S) is false for padding, among the remembered tokens and then those of `context`.
        `suffix_sees` (T, T) says which tokens of the suffix each of them attends to; (1, T), all of them.
        Those that aren't `needed` (B, T) may come out wrong, so no other may see them.
        """
        context_spans = self._context_spans(valid, context)
        suffix_spans = {} if suffix_sees is None else self._suffix_spans(valid, suffix_sees, needed)
        extended = []
        for index, (layer, crosses) in enumerate(zip(self, self.crosses, strict=True)):
            memory = None if memories is None else memories[index]
            memory, context, suffix = layer(
                memory, context, context_spans, suffix, suffix_spans.get(crosses), condition
            )
            extended.append(memory)
        return extended, suffix

    def _context_spans(self, valid: Tensor, context: list[Tensor]) -> list[Span]:
        positions = valid.cumsum(dim=1) - 1  # padding takes up none
        end = valid.shape[1] - sum(x.shape[1] for x in context)
        spans = []
        for x in context:
            start, end = end, end + x.shape[1]
            spans.append(make_span(self.shape, positions[:, start:end], valid[:, None, :end], self.flash))
        return spans

    def _suffix_spans(self, valid: Tensor, sees: Tensor, needed: Tensor | None) -> dict[bool, Span]:
        """By whether the layer crosses. There, the suffix's positions start again from zero."""
        batch, (rows, length) = len(valid), sees.shape
        offsets = torch.arange(length, device=valid.device)[None]
        visible = torch.cat([valid[:, None].expand(-1, rows, -1), sees.expand(batch, -1, -1)], dim=2)
        places = {False: (valid.sum(dim=1, keepdim=True) + offsets, visible), True: (offsets, valid[:, None])}
        return {
            crosses: make_span(self.shape, *place, self.flash)._replace(needed=needed)
            for crosses, place in places.items()
            if crosses in self.crosses
        }
