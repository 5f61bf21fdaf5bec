"""A single-device policy becomes a parallel one, from outside and in a fixed order."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from paceline.device.precision import Precision
from paceline.distributed.layout import Layout
from paceline.distributed.world import NEVER, World
from paceline.errors import UserError
from paceline.policies.flow.blocks import flash_agrees
from paceline.policies.flow.two_streams import TwoStreams
from paceline.policies.interface import Policy
from paceline.policies.resnet.model import ConvNorm

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

logger = logging.getLogger(__name__)


def parallelize(policy: Policy, layout: Layout, precision: Precision, world: World) -> nn.Module:
    """The module to call. Parameters keep their names; those on the meta device get memory, but no values."""
    # Replacing `forward` leaves names alone, and FSDP's hooks outside of what is recomputed or compiled.
    for unit in policy.units() or [policy]:
        if layout.recompute:
            unit.forward = recomputed(unit.forward)
        if layout.compile.enable:
            unit.forward = _compiled(unit.forward, layout)
    if layout.uses_fsdp:
        _shard(policy, layout, precision, world)
    materialize(policy, torch.device("cpu") if layout.cpu_offload else world.device, world.device)
    for module in policy.skippable():
        module.to(world.device)  # FSDP offloads only what it shards
    if world.device.type == "cuda" and policy.config.capabilities.channels_last and not layout.uses_fsdp:
        store_channels_last(policy)
    if world.device.type == "cuda" and precision.name != "no":
        use_flash_attention(policy, world.device, precision.dtype)
    if layout.uses_fsdp or layout.graphs or world.size == 1:
        return policy
    # Newer torch deprecates broadcast_buffers, for an argument that 2.11 lacks.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.parallel.DistributedDataParallel(
            policy,
            process_group=world.gradient_group(),
            init_sync=False,
            broadcast_buffers=False,
            find_unused_parameters=layout.ddp.find_unused_parameters,
            gradient_as_bucket_view=layout.ddp.gradient_as_bucket_view,
        )


@contextlib.contextmanager
def accumulating(model: Any, more_follow: bool) -> Iterator[None]:
    """Around a micro-batch: replicas exchange gradients after the last one alone."""
    if hasattr(model, "set_requires_all_reduce"):
        # Shards are still reduced each time, or every rank would hold whole gradients.
        model.set_requires_all_reduce(not more_follow)
    with model.no_sync() if more_follow and hasattr(model, "no_sync") else contextlib.nullcontext():
        yield


def materialize(policy: Policy, parameter_device: torch.device, buffer_device: torch.device) -> None:
    buffers = {module: dict(module.named_buffers(recurse=False)) for module in policy.modules()}
    if any(parameter.is_meta for parameter in policy.parameters()):
        policy.to_empty(device=parameter_device)
    else:
        policy.to(parameter_device)
    for module, named in buffers.items():
        for name, buffer in named.items():
            setattr(module, name, buffer.to(buffer_device))


def store_channels_last(policy: Policy) -> None:
    """A ResNet's images are channels-last, so cuDNN would reorder each kernel and its gradient in every step."""
    for module in policy.modules():
        if isinstance(module, ConvNorm) and module.weight.shape[-1] > 1:
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def use_flash_attention(policy: Policy, device: torch.device, dtype: torch.dtype) -> None:
    for module in policy.modules():
        if isinstance(module, TwoStreams):
            module.flash = flash_agrees(module.shape, device, dtype)
            if not module.flash:
                logger.info("FlashAttention is missing or wrong on this GPU, so attention uses a mask.")


def recomputed(forward: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    return partial(checkpoint, forward, use_reentrant=False)


def is_compiler_failure(error: Exception) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def _compiled(forward: Any, layout: Layout) -> Any:
    settings = layout.compile
    backend = settings.backend or "inductor"
    if backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
        raise UserError(f"torch.compile has no backend {backend}. Use one of: {', '.join(backends)}.")
    # Blocks of one class share their code, and each width counts as a recompilation of it.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    try:
        return torch.compile(
            forward,
            backend=backend,
            mode=settings.mode,
            fullgraph=bool(settings.fullgraph),
            dynamic=bool(settings.dynamic),
        )
    except RuntimeError as error:
        raise UserError(f"--accelerator.compile.mode={settings.mode} is refused: {error}") from error


def sharded_units(policy: Policy) -> list[nn.Module]:
    skipped = {inner for module in policy.skippable() for inner in module.modules()}
    return [unit for unit in policy.units() if unit not in skipped]


def _shard(policy: Policy, layout: Layout, precision: Precision, world: World) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    if world.device.type == "mps":
        raise UserError("A Mac's GPU shares the host's memory. Leave out --accelerator.fsdp.cpu_offload.")
    on_gpu = world.device.type == "cuda"
    shard = partial(
        fully_shard,
        mesh=_mesh(layout, world),
        offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if layout.cpu_offload else OffloadPolicy(),
    )
    casts = policy.units_take_cast_weights and precision.name != "no"
    # Inputs are left alone, since a cast would round flow times and rotary tables.
    dtypes = MixedPrecisionPolicy(
        precision.dtype if casts else None, torch.float32, cast_forward_inputs=False
    )
    units: list[Any] = sharded_units(policy)
    for unit in units:
        shard(unit, mp_policy=dtypes, reshard_after_forward=layout.reshard_after_forward)
    # FSDP prefetches in the backward pass by itself, but in the forward pass only as far as the host runs ahead.
    for unit, following in pairwise(units if policy.config.capabilities.ordered_units else []):
        unit.set_modules_to_forward_prefetch([following])
    # The root holds the action heads, which stay in fp32, and is needed again as soon as backward starts.
    ignored = {parameter for module in policy.skippable() for parameter in module.parameters()}
    shard(policy, reshard_after_forward=False, ignored_params=ignored)


def _mesh(layout: Layout, world: World) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    if not dist.is_initialized():
        # CPU offload in a single process.
        backend = "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if layout.replicas == 1:
        return DeviceMesh.from_group(dist.group.WORLD, world.device.type, mesh_dim_names=("shard",))  # type: ignore[arg-type]
    # Neighbouring ranks, which share a machine, share a replica.
    grid = torch.arange(world.size).view(layout.replicas, layout.shards)
    groups: Any = [
        dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=NEVER)[0] for ranks in (grid.T, grid)
    ]
    return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=("replicate", "shard"))
