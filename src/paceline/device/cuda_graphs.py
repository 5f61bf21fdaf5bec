"""CUDA graphs: a function's kernels are recorded once, and then launched together without its Python."""

import gc
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from paceline.config.capabilities import Capabilities
from paceline.errors import UserError

FLAG = "--accelerator.cuda_graphs"
WARM_UP_CALLS = 3
_MOST_VARIANTS = 8


def refusal(cause: str) -> UserError:
    return UserError(f"{FLAG} {cause}. Use {FLAG}=false.")


def require_static(policy: Capabilities) -> None:
    """A replay skips a policy's Python, and would silently freeze whatever that decides."""
    if not policy.static_step:
        raise refusal(
            "is for policies with the same kernels in each step, as Capabilities(static_step=True) says"
        )


@dataclass
class _Variant:
    signature: tuple[Any, ...]
    inputs: list[Any]
    calls: int = 0
    replay: Callable[[], None] | None = None
    result: Any = None


class Graphed:
    """Calls `function`, which may neither read the device nor change any state but tensors, in place.

    Among its nested arguments, tensors and floats may differ from call to call, and floats arrive as tensors.
    Each set of shapes and other values has a graph of its own. The calls that warm one up are real calls, so
    nothing runs twice. A result holds until the next call.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device = function, device
        self._recorder = CudaRecorder(device)
        self._variants: list[_Variant] = []

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        signature = (structure, *map(_fixed_part, leaves))
        variant = next((each for each in self._variants if each.signature == signature), None)
        if variant is None:
            if len(self._variants) == _MOST_VARIANTS:
                return self._function(*arguments)
            variant = _Variant(signature, [self._room_for(leaf) for leaf in leaves])
            self._variants.append(variant)
        for room, leaf in zip(variant.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                room.copy_(leaf)
            elif isinstance(leaf, float):
                room.fill_(leaf)

        def call() -> Any:
            return self._function(*structure.unflatten(variant.inputs))

        variant.calls += 1
        if variant.calls <= WARM_UP_CALLS:
            return self._recorder.warm_up(call)
        if variant.replay is None:
            variant.replay, variant.result = self._recorder.record(call)
        variant.replay()
        return variant.result

    def _room_for(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.empty_like(leaf, device=self._device)
        return torch.empty((), dtype=torch.float32, device=self._device) if isinstance(leaf, float) else leaf


def _fixed_part(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return float if isinstance(leaf, float) else leaf


class CudaRecorder:
    """All that needs a GPU. Its graphs share their memory, since they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise refusal(f"needs a GPU, but the device is {device}")
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, call: Callable[[], Any]) -> Any:
        """On the stream that will record: libraries set themselves up for a stream when it first calls."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = call()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def record(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """The function that replays `call`, and the tensors that it fills. Recording runs no kernel."""
        gc.collect()  # an earlier graph mustn't be destroyed in the middle of this
        graph = torch.cuda.CUDAGraph()
        # So that cuBLAS takes its workspace from this graph's memory. The stream's own is freed with any graph
        # of that stream, and PyTorch hands out the same few streams in turn.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            # The loader, the checkpoint writer and NCCL's watchdog go on calling CUDA from their threads.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Ending a failed recording raises too, with less to say than the first error.
            first = error.__context__ or error
            cause = textwrap.shorten(str(first), 300)
            raise UserError(f"{FLAG} failed to record: {cause}. Use {FLAG}=false.") from error
        torch._C._cuda_clearCublasWorkspaces()
        return graph.replay, result
