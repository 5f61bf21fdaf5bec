"""Work and memory that the null GPU counts, each beside the plain form that wastes it."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.null_gpu import counting
from paceline.distributed.shards import copy_to_main
from paceline.distributed.world import World
from paceline.launch.placement import Placement
from paceline.optim.master_weights import MasterWeights
from tests.gpu.support import tiny_rig
from tests.null_gpu.support import GRAPHED, flags, observe

pytestmark = pytest.mark.null_gpu

GPU = World(Placement(), torch.device("cuda", 0))


@pytest.mark.parametrize("kind", ["act", "diffusion", "pi05"])
def test_the_weights_take_a_few_launches_to_cast(kind):
    def launches():
        with tiny_rig(kind, GPU, "bf16", augment=False) as rig:
            rig.step()
            with counting() as asked:
                rig.step()
            return asked["launches"], MasterWeights(rig.train_step.policy, torch.bfloat16)._buckets

    together, buckets = launches()
    with mock.patch.object(MasterWeights, "rounded", lambda _: contextlib.nullcontext()):
        one_by_one, _ = launches()
    weights = sum(map(len, buckets))
    assert weights > 30
    assert together <= one_by_one - 2 * weights + 6


def test_validation_records_its_graph_once(data, vlm, tmp_path):
    validated = ("--dataset.eval_episodes=[1,2]", "--max_eval_samples=8", "--steps=4", "--eval_steps=1")
    seen = observe(flags("diffusion", data, vlm, tmp_path, *GRAPHED, *validated, "--ema.enable=true"))
    # Two batches each: three to warm up, and one to record.
    assert [(bool(each["recorded"]), each["replays"]) for each in seen.scorings] == [
        (False, 0),
        (True, 1),
        (False, 2),
        (False, 2),
    ]


def test_a_save_pins_little_more_than_it_holds():
    sizes = [5 * 2**exponent for exponent in (18, 18, 17, 17, 17, 14, 10, 3, 0)] * 3
    tensors = {str(number): torch.empty(size, device="cuda") for number, size in enumerate(sizes)}

    def pinned_share(copy):
        copies = copy()
        assert all(each.is_pinned() for each in copies.values())
        blocks = {
            each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in copies.values()
        }
        return sum(2 ** (size - 1).bit_length() for size in blocks.values()) / (4 * sum(sizes))

    with counting() as asked:
        assert pinned_share(lambda: copy_to_main(GPU, tensors, pinned=True)) < 1.1
    assert not asked["syncs"]
    assert pinned_share(lambda: {k: v.to("cpu", non_blocking=True) for k, v in tensors.items()}) > 1.5


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls[operator.__name__.partition(".")[0]] += 1
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("kind", "precision", "flash", "masked"),
    [
        ("pi05", "bf16", 2 + 3, 0),  # the prefix in all layers but the last, and the actions in all
        ("pi0", "bf16", 2, 3),  # its state doesn't see its actions
        ("smolvla", "bf16", 1 + 1, 1 + 1),  # the prefix and a crossing layer; the state and a causal layer
        ("pi05", "no", 0, 2 + 3),
    ],
)
def test_a_vlas_attention_takes_the_flash_kernel(kind, precision, flash, masked):
    tower = mock.patch("paceline.policies.flow.siglip.TowerLayer.forward", lambda _, x: x)
    with tiny_rig(kind, GPU, precision) as rig, tower, Operators() as seen:
        rig.step()
    calls = seen.calls
    assert (calls["_flash_attention_forward"], calls["_scaled_dot_product_efficient_attention"]) == (
        flash,
        masked,
    )
