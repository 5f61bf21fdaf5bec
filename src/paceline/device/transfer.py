"""Double buffering: while the GPU computes on one batch, the next one arrives on a stream of its own."""

from collections import deque
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def pinned(batch: T, device: torch.device) -> T:
    # A new thread starts on GPU 0, where pinning would create a context.
    with torch.cuda.device(device):
        return tree_map_only(Tensor, Tensor.pin_memory, batch)


def on_gpu(batches: Iterator[T], device: torch.device, lead: int) -> Iterator[T]:
    """Each of the pinned `batches`, ready for the current stream, with the next one's copy under way.

    The host runs at most `lead` batches ahead of the GPU, which bounds the memory that waiting ones take.
    """
    copies, compute = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def move(tensor: Tensor) -> Tensor:
        moved = tensor.to(device, non_blocking=True)
        moved.record_stream(compute)  # or the next copy could reuse its memory while a step still reads it
        return moved

    def send() -> tuple[T, torch.cuda.Event] | None:
        if (batch := next(batches, None)) is None:
            return None
        with torch.cuda.stream(copies):
            return tree_map_only(Tensor, move, batch), copies.record_event()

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
