"""Between whole tensors and this rank's part of them. For a tensor that isn't sharded the two are the same."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.device.transfer import pinned_like
from paceline.distributed.world import World

# DTensors are told by their attributes, since importing the class takes a second.


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory. For use without gradients."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_part(value: Tensor, like: Tensor) -> Tensor:
    """The rows of a whole `value` that this rank holds of `like`."""
    if not hasattr(like, "device_mesh"):
        return value
    axis = like.device_mesh.ndim - 1
    rows = -(-len(value) // like.device_mesh.size(axis))
    first = rows * like.device_mesh.get_local_rank(axis)
    return value[first : first + rows]


def sum_over_shards(value: Tensor, like: Tensor, device: torch.device) -> Tensor:
    if not hasattr(like, "device_mesh"):
        return value
    total = value.to(device)
    dist.all_reduce(total, group=like.device_mesh.get_group(like.device_mesh.ndim - 1))
    return total.to(value.device)


@torch.no_grad()
def fill(world: World, tensors: Mapping[str, Tensor], source: Mapping[str, Tensor] | None) -> None:
    """Set `tensors` on all ranks from rank 0's `source`, with one whole tensor in memory at a time."""
    for name, tensor in tensors.items():
        world.mark("the loading of weights")
        if source is None:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=world.device)
        else:
            with world.patient():
                value = source[name].to(world.device, tensor.dtype).contiguous()
        if world.size > 1:
            dist.broadcast(value, src=0)
        local(tensor).copy_(own_part(value, tensor))


@torch.no_grad()
def copy_to_main(world: World, tensors: Mapping[str, Tensor], pinned: bool) -> dict[str, Tensor]:
    """Whole copies in rank 0's host memory; nothing elsewhere. Pinned copies arrive in the device's time."""
    copies = {}
    places = pinned_like(tensors) if pinned and world.is_main else None
    for name, tensor in tensors.items():
        world.mark("a save")
        value = whole(tensor)
        if places is not None:
            copies[name] = places[name].copy_(value, non_blocking=True)
        elif world.is_main:
            copies[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copies
