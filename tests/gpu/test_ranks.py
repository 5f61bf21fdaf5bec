"""Two real ranks: over NCCL on two GPUs, and over gloo on a CPU."""

import json
import pickle
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch

from paceline.config.parallel import AccumulationConfig, DdpConfig, ParallelismConfig
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks
from tests.gpu.support import as_on_a_gpu, gap, kernels, tiny_rig, trained, without_kinks

SHARDED = {"parallelism": ParallelismConfig(dp_shard=2)}


def reduction(world, **options):
    """What happens in a backward pass, in order; and the number of blocks of memory that hold the gradients."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    events = []

    def reduce(state, bucket):
        events.append("reduce")
        return allreduce_hook(state, bucket)

    def before_update(*_):
        blocks.append(
            len({each.grad.untyped_storage().data_ptr() for each in train_step.optimizer.parameters.values()})
        )

    with tiny_rig("act", world, **options) as rig:
        train_step, blocks = rig.train_step, []
        train_step.model.register_comm_hook(None, reduce)
        train_step.policy.backbone.stem.conv.weight.register_hook(lambda _: events.append("first layer"))
        with mock.patch.object(train_step.optimizer, "step", before_update):
            rig.step()
    return events, blocks[0]


def gathered_ahead(world):
    """As each block but the last starts to compute, whether the next one's weights have been asked for."""
    with tiny_rig("act", world, settings=SHARDED) as rig:
        units, ahead = rig.train_step.policy.units(), []
        for unit, following in pairwise(units):
            group = following._get_fsdp_state()._fsdp_param_group
            unit.register_forward_pre_hook(
                lambda *_, group=group: ahead.append(group._all_gather_result is not None)
            )
        rig.step()
    return ahead


def observe(device, path):
    from torch.distributed.fsdp import FSDPModule

    with join_world(device) as world, as_on_a_gpu(world.device), without_kinks():
        accumulated = {"gradient_accumulation": AccumulationConfig(2)}
        with kernels(channels_last=True):
            ddp = trained("diffusion", world, **accumulated)
            graphed = trained("diffusion", world, cuda_graphs=True, **accumulated)
        seen = {
            "graphed": [gap(graphed, ddp), graphed.forward_calls < ddp.forward_calls],
            "sharded": gap(trained("diffusion", world, settings=SHARDED, **accumulated), ddp),
            "views": reduction(world),
            "copies": reduction(world, ddp=DdpConfig(gradient_as_bucket_view=False)),
            "prefetch": gathered_ahead(world),
        }
        with mock.patch.object(FSDPModule, "set_modules_to_forward_prefetch"):
            seen["no prefetch"] = gathered_ahead(world)
        if world.is_main:
            path.write_text(json.dumps(seen))


@pytest.fixture(
    scope="module",
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def seen(request, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("PyTorch sees fewer than two GPUs, so NCCL wasn't tested")
    path = tmp_path_factory.mktemp("ranks") / "seen.json"
    with mock.patch("paceline.launch.supervisor._pickled", pickle.dumps):  # a bare machine lacks cloudpickle
        run_on_ranks(partial(observe, request.param, path), 2)
    return json.loads(path.read_text())


def test_graphed_replicas_and_shards_train_as_ddp_does(seen):
    difference, replayed = seen["graphed"]
    assert replayed
    assert difference <= 1e-3
    assert seen["sharded"] <= 1e-3


def test_ddp_reduces_in_place_while_the_backward_pass_goes_on(seen):
    (events, blocks), (_, blocks_without_views) = seen["views"], seen["copies"]
    assert events.index("reduce") < events.index("first layer")
    assert blocks == events.count("reduce") < blocks_without_views


def test_fsdp_gathers_each_block_while_the_one_before_computes(seen):
    assert set(seen["prefetch"]) == {True}
    assert set(seen["no prefetch"]) == {False}
