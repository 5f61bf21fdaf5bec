"""The VLAs' attention without a mask is the masked one. On a CPU, a loop stands in for FlashAttention."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from paceline.policies.flow import flash
from paceline.policies.flow.blocks import BlockShape, flash_agrees
from tests.gpu.support import gap, tiny_rig, train

GEMMA = BlockShape(width=2048, hidden=0, heads=8, kv_heads=1, head_dim=256, eps=0, gemma=True)
SMOLVLM = BlockShape(width=960, hidden=0, heads=15, kv_heads=5, head_dim=64, eps=0, gemma=False)


def sequence_by_sequence(queries, keys, values, query_starts, key_starts, most_queries, most_keys):
    """What the kernel's manual says, with its conditions."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(queries), len(keys))
    assert 1 < query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
    outputs = []
    for rows, columns in zip(
        *(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True
    ):
        if rows[1] > rows[0]:
            parts = queries[slice(*rows)], keys[slice(*columns)], values[slice(*columns)]
            heads_first = [each.transpose(0, 1)[None] for each in parts]
            outputs.append(F.scaled_dot_product_attention(*heads_first, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


@contextlib.contextmanager
def kernel_on(device):
    real = sequence_by_sequence if device.type == "cpu" else flash._kernel
    with mock.patch.object(flash, "_kernel", side_effect=real) as kernel:
        yield kernel


def test_packing_is_exact_wherever_the_padding_lies():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(4, *shape, 8, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((3, 4), (6, 2), (6, 2))
    )
    visible = torch.tensor(
        [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0]]
    ).bool()
    with kernel_on(queries.device):
        ours = flash.attend_packed(queries, keys, values, flash.pack(visible, 3))
    heads_first = [each.transpose(1, 2) for each in (queries, keys, values)]
    masked = F.scaled_dot_product_attention(*heads_first, visible[:, None, None], enable_gqa=True)
    first, second = (
        (each, *torch.autograd.grad(each.square().sum(), (queries, keys, values)))
        for each in (ours, masked.transpose(1, 2).flatten(2))
    )
    torch.testing.assert_close(first, second, rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [GEMMA, SMOLVLM], ids=["gemma", "smolvlm"])
def test_a_run_takes_the_kernel_only_if_it_agrees(world, shape):
    with kernel_on(world.device):
        assert flash_agrees(shape, world.device, torch.bfloat16)
        pack = flash.pack
        with mock.patch("paceline.policies.flow.blocks.pack", lambda seen, n: pack(seen | True, n)):
            assert not flash_agrees(shape, world.device, torch.bfloat16)
    assert flash_agrees(shape, world.device, torch.bfloat16) == (world.device.type == "cuda")


@pytest.mark.parametrize(
    "kind", ["pi05", *(pytest.param(k, marks=pytest.mark.slow) for k in ("pi0", "smolvla"))]
)
def test_a_vla_trains_as_with_the_mask(world, kind):
    """In fp16, which rounds least. The two prompts differ in length."""

    def outcome(uses_flash):
        with kernel_on(world.device) as kernel, tiny_rig(kind, world, "fp16", augment=False) as rig:
            rig.train_step.policy.layers.flash = uses_flash
            kernel.reset_mock()
            result = train(rig, 3)
        assert kernel.called == uses_flash
        return result

    assert gap(outcome(True), outcome(False)) < 5e-3
