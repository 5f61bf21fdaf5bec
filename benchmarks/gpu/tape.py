"""CUDA graphs, acted out on a CPU, so that all the code around them can run without a GPU.

As on a GPU, recording changes no tensor and refuses to read one, and a replay runs the same operators with the
same numbers on the same memory, and none of the Python. It is no faster than the plain call.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class HostAccess(RuntimeError):
    """An operator that would make a GPU and its host wait for each other."""


class WithoutHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            needs_host = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            # lift_fresh is a tensor made of Python's values, which a GPU would have to fetch.
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            needs_host = operator is aten.lift_fresh.default or not tags.isdisjoint(operator.tags)
        if needs_host:
            raise HostAccess(f"{operator} needs the host")
        return operator(*arguments, **keywords or {})


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
        self._before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **keywords)
        for tensor in _tensors((arguments, keywords)):
            if (storage := tensor.untyped_storage()).data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        # Aliases, which keep these addresses and strides whatever becomes of the tensors.
        fixed = tree_map_only(Tensor, Tensor.detach, (arguments, keywords))
        result = operator(*arguments, **keywords)
        self._calls.append((operator, *fixed, [tensor.detach() for tensor in _tensors(result)]))
        return result

    def undo(self) -> None:
        for storage, content in self._before.values():
            storage.copy_(content)
        self._before.clear()

    @torch.no_grad()
    def replay(self) -> None:
        for operator, arguments, keywords, outputs in self._calls:
            for output, value in zip(outputs, _tensors(operator(*arguments, **keywords)), strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


class TapeRecorder:
    """In place of `paceline.device.cuda_graphs.CudaRecorder`."""

    def __init__(self, device: torch.device) -> None:
        pass

    def warm_up(self, call: Callable[[], Any]) -> Any:
        return call()

    def record(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        with torch.random.fork_rng(devices=[]), _Tape() as tape, WithoutHost():
            result = call()
        tape.undo()
        return tape.replay, result


@contextlib.contextmanager
def graphs_on(device: torch.device) -> Iterator[None]:
    """On a CPU, graphs become tapes, and policies and augmentation take the branches that a GPU takes."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(mock.patch("paceline.device.cuda_graphs.CudaRecorder", TapeRecorder))
            stack.enter_context(mock.patch("paceline.data.transforms.base.can_look_at", lambda _: False))
            # No tensor then passes for one that the CPU's tuned kernels take.
            stack.enter_context(mock.patch("paceline.device.kernels.Tensor", None))
        yield
