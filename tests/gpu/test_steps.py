"""The default path on a GPU, and compilation."""

import contextlib
import os
import shutil
from unittest import mock

import pytest
import torch

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.tape import WithoutHost
from paceline.config.optimizer import OptimizerConfig
from paceline.config.parallel import CompileConfig
from paceline.distributed.shards import copy_to_main, fill
from paceline.distributed.world import World
from paceline.launch.placement import Placement
from paceline.policies.flow.blocks import Span, attend
from tests.gpu.support import as_on_a_gpu, each_policy, gap, kernels, tiny_rig, train, trained, without_kinks


@contextlib.contextmanager
def never_waiting(device):
    if device.type == "cpu":
        with WithoutHost():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_policy(("diffusion", "no"), ("smolvla", "bf16"))
def test_a_step_never_waits_for_the_device(world, kind, precision):
    with tiny_rig(kind, world, precision) as rig:
        rig.step()  # cuDNN's autotuner waits, once
        micro = rig.loader.take()
        with never_waiting(world.device), mock.patch.object(rig.loader, "take", return_value=micro):
            rig.step()
            rig.train_step.policy.register_forward_hook(
                lambda _, __, sums: [each.item() for each in sums.values()]
            )
            with pytest.raises(RuntimeError, match=r"needs the host|synchronizing CUDA operation"):
                rig.step()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@each_policy()
@without_kinks()
def test_a_gpus_kernels_train_as_the_cpus_do(device, kind, precision):
    """Without dropout and augmentation, whose masks and nearest pixels may differ. The reference is in fp32."""

    def outcome(device, precision):
        with tiny_rig(kind, World(Placement(), torch.device(device)), precision, augment=False) as rig:
            for module in rig.train_step.policy.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.0
            return train(rig)

    with as_on_a_gpu(torch.device(device)):
        ours = outcome(device, precision)
    reference, exact = outcome("cpu", "no"), precision == "no"
    torch.testing.assert_close(ours.losses, reference.losses, rtol=1e-3 if exact else 0.05, atol=0)
    assert (ours.update - reference.update).norm() / reference.update.norm() < (0.02 if exact else 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
@without_kinks()
def test_rounding_alone_fails_no_comparison(kind):
    """A CPU can't round as a GPU does, but it can start from weights that are off by as much."""
    cpu, generator = World(Placement(), torch.device("cpu")), torch.Generator().manual_seed(0)
    with tiny_rig(kind, cpu, augment=False) as rig:
        for name, weight in rig.train_step.optimizer.parameters.items():
            weight.data.mul_(1 + 1e-5 * torch.randn(weight.shape, generator=generator))
            rig.train_step.ema.weights[name].copy_(weight.data)
        nudged = train(rig)
    assert 0 < gap(nudged, trained(kind, cpu, augment=False)) < 1e-3


def test_masked_attention_has_finite_gradients_where_cudnns_has_none(world):
    """With 192 keys, which SmolVLA has for a prompt of 13 tokens, and a head whose scores are all low."""
    queries, keys, values = torch.randn(3, 2, 192, 1, 64, device=world.device, dtype=torch.bfloat16) / 8
    queries[..., 0], keys[..., 0] = 32, -32
    visible = torch.ones(2, 1, 192, 192, dtype=torch.bool, device=world.device)
    attend(queries.requires_grad_(), keys, values, Span(None, None, visible)).square().sum().backward()
    assert queries.grad.isfinite().all()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["act", pytest.param("diffusion", marks=pytest.mark.slow)])
@without_kinks()
def test_channels_last_kernels_change_neither_the_run_nor_what_is_saved(world, kind):
    """Each layout trains for two steps, and then takes the other's place for two more."""
    settings = {"optimizer": OptimizerConfig(type="adamw", lr=1e-3, eps=1e-2)}
    with contextlib.ExitStack() as stack:
        rigs = []
        for channels_last in (False, True):
            with kernels(channels_last):
                rigs.append(stack.enter_context(tiny_rig(kind, world, settings=settings)))
        plain, reordered = (train(rig, 2) for rig in rigs)
        assert gap(reordered, plain) <= 1e-3
        held = [rig.train_step.weights() | rig.train_step.state() for rig in rigs]
        assert [all(each.is_contiguous() for each in tensors.values()) for tensors in held] == [True, False]
        saved = [copy_to_main(world, tensors, pinned=False) for tensors in held]
        assert all(each.is_contiguous() for each in saved[1].values())
        for tensors, others in zip(held, reversed(saved), strict=True):
            fill(world, tensors, others)
            torch.testing.assert_close(tensors, others, rtol=0, atol=0, check_device=False)
        plain, reordered = (train(rig, 2) for rig in rigs)
        assert gap(reordered, plain) <= 1e-3


def test_a_gpu_stores_kernels_channels_last(world):
    with tiny_rig("act", world) as rig:
        assert rig.train_step.policy.backbone.stem.conv.weight.is_contiguous() == (world.device.type == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "graphs"), [("diffusion", False), ("diffusion", True), ("pi0", True)])
@without_kinks()
def test_compiled_blocks_train_as_eager_ones_do(world, kind, graphs):
    if world.device.type == "cuda" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        pytest.skip("Triton finds no C compiler, so compilation wasn't tested")
    backend = "inductor" if world.device.type == "cuda" else "aot_eager"
    compiled = trained(kind, world, compile=CompileConfig(enable=True, backend=backend), cuda_graphs=graphs)
    assert gap(compiled, trained(kind, world)) <= 1e-2
