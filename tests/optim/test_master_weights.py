"""Casting the weights together gives autocast's run, bit for bit."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.gpu.cases import CASES
from paceline.config.parallel import AccumulationConfig, CompileConfig
from paceline.distributed.world import World, join_world
from paceline.launch.placement import Placement
from paceline.launch.supervisor import run_on_ranks
from paceline.optim.master_weights import MasterWeights, _Cast, in_buckets
from tests.gpu.support import as_on_a_gpu, gap, tiny_rig, trained
from tests.training.support import narrow_resnet

CPU = World(Placement(), torch.device("cpu"))
ACCUMULATED = {"gradient_accumulation": AccumulationConfig(2)}


def gap_from_autocast(kind, world=CPU, precision="bf16", steps=2, **options):
    with (
        as_on_a_gpu(world.device),
        narrow_resnet(),
        mock.patch("paceline.optim.master_weights._BUCKET_ELEMENTS", 2000),
    ):
        with mock.patch.object(_Cast, "apply", wraps=_Cast.apply) as cast:
            ours = trained(kind, world, precision, steps, augment=False, **options)
        assert cast.call_count > steps
        assert ours.update.any()
        with mock.patch.object(MasterWeights, "rounded", lambda _: contextlib.nullcontext()):
            return gap(ours, trained(kind, world, precision, steps, augment=False, **options))


@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("act", "diffusion") else pytest.param(kind, marks=pytest.mark.slow) for kind in CASES],
)
def test_each_policy_trains_as_under_autocast(kind):
    assert gap_from_autocast(kind, **ACCUMULATED) == 0


def test_a_layer_that_autocast_leaves_alone_is_noticed():
    rule = "paceline.optim.master_weights._is_rounded_by_autocast"
    with mock.patch(rule, lambda layer: type(layer).__name__ in ("Linear", "ConvNorm", "Head")):
        assert gap_from_autocast("act") > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        {"cuda_graphs": True, "steps": 7},
        {"compile": CompileConfig(enable=True, backend="aot_eager", fullgraph=True)},
    ],
    ids=["fp16", "graphed", "compiled"],
)
def test_so_do_the_other_paths(options):
    assert gap_from_autocast("pi05", **options) == 0


def on_two_ranks():
    with join_world("cpu") as world:
        assert gap_from_autocast("act", world, **ACCUMULATED) == 0


@pytest.mark.slow
def test_so_do_replicas():
    run_on_ranks(on_two_ranks, 2)


def test_the_last_layers_gradients_arrive_before_the_first_are_computed():
    """Or DDP could exchange none of them during the backward pass."""
    with (
        narrow_resnet(),
        mock.patch("paceline.optim.master_weights._BUCKET_ELEMENTS", 500),
        tiny_rig("act", CPU, "bf16", augment=False) as rig,
    ):
        policy, order = rig.train_step.policy, []
        last, first = policy.decoder.layers[0].feedforward.down, policy.backbone.stem.conv
        last.weight.register_post_accumulate_grad_hook(lambda _: order.append("last"))
        first.weight.register_post_accumulate_grad_hook(lambda _: order.append("first"))
        rig.step()
    assert order == ["last", "first"]
    assert all(type(each) is torch.nn.Parameter for each in policy.parameters())


def test_the_layers_of_a_users_extra_loss_keep_their_own_weights():
    with narrow_resnet(), tiny_rig("act", CPU, augment=False) as rig:
        policy, head = rig.train_step.policy, torch.nn.Linear(2, 2)
        policy.extra_losses.add("own", head, 1.0)
        with MasterWeights(policy, torch.bfloat16).rounded():
            assert (head.weight.dtype, policy.latent_in.weight.dtype) == (torch.float32, torch.bfloat16)


def test_an_unused_weight_gets_no_gradient():
    used, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    _Cast.apply(torch.bfloat16, used, unused)[0].sum().backward()
    assert (used.grad.tolist(), unused.grad) == ([1, 1, 1], None)


def test_buckets_keep_the_order_and_the_limit():
    sizes = [0, 2, 3, 9, 0, 1, 5]
    assert in_buckets([(size, size) for size in sizes], 5) == [[0, 2, 3], [9], [0, 1], [5]]
