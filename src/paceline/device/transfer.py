"""Copies between host and device. While a GPU computes on one batch, the next arrives on a stream of its own."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from paceline.device.precision import widest_float

T = TypeVar("T")

_ALIGNMENT = 256


def moved(batch: T, device: torch.device) -> T:
    """A plain copy, for which the host waits."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, widest_float(device) if tensor.dtype == torch.float64 else None)

    return _each_tensor(move, batch)


def pinned(batch: T, device: torch.device) -> T:
    # A new thread starts on GPU 0, where pinning would create a context.
    with torch.cuda.device(device):
        return _each_tensor(Tensor.pin_memory, batch)


def pinned_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Empty and contiguous. They share blocks, since the allocator rounds each block up to a power of two."""
    sizes = {name: max(1, -(-tensor.nbytes // _ALIGNMENT)) * _ALIGNMENT for name, tensor in tensors.items()}
    unplaced, free, places = sum(sizes.values()), list[Tensor](), {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size, tensor = sizes[name], tensors[name]
        if all(len(room) < size for room in free):
            exponent = max((size - 1).bit_length(), unplaced.bit_length() - 1)
            free.append(torch.empty(2**exponent, dtype=torch.uint8, pin_memory=True))
        index = next(index for index, room in enumerate(free) if len(room) >= size)
        places[name] = free[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[index], unplaced = free[index][size:], unplaced - size
    return places


def on_gpu(batches: Iterator[T], device: torch.device, lead: int) -> Iterator[T]:
    """Each of the pinned `batches`, ready for the current stream, with the next one's copy under way.

    The host runs at most `lead` batches ahead of the GPU, which bounds the memory that waiting ones take.
    """
    copies, compute = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def move(tensor: Tensor) -> Tensor:
        copy = tensor.to(device, non_blocking=True)
        copy.record_stream(compute)  # or the next copy could reuse its memory while a step still reads it
        return copy

    def send() -> tuple[T, torch.cuda.Event] | None:
        if (batch := next(batches, None)) is None:
            return None
        with torch.cuda.stream(copies):
            return _each_tensor(move, batch), copies.record_event()

    reached: deque[torch.cuda.Event] = deque()
    upcoming = send()
    while upcoming is not None:
        batch, arrived = upcoming
        compute.wait_event(arrived)
        reached.append(compute.record_event())
        if len(reached) > lead:
            reached.popleft().synchronize()
        upcoming = send()
        yield batch


def _each_tensor(change: Callable[[Tensor], Tensor], batch: T) -> T:
    # Visiting each sample's task would take a third of the host's time in a graphed step.
    def is_texts(node: object) -> bool:
        return type(node) is list and set(map(type, node)) == {str}

    return tree_map_only(Tensor, change, batch, is_texts)
