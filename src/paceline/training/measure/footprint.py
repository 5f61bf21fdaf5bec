"""An estimate of one rank's memory, from a step on fake tensors, which have shapes but take up no room."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paceline.device.precision import Precision
from paceline.distributed.layout import Layout
from paceline.distributed.parallelize import recomputed, sharded_units
from paceline.features import Batch
from paceline.optim.optimizer import Optimizer
from paceline.policies.interface import Policy
from paceline.rng import draw
from paceline.training.context import RunContext
from paceline.training.setup.model import build_trainable


@dataclass(frozen=True)
class Footprint:
    on_device: dict[str, float]
    """Bytes, by what they hold."""
    offloaded: float
    checkpoint: float
    """The whole copies that rank 0 makes for a save."""


def estimate_footprint(context: RunContext, sample: Batch) -> Footprint:
    """`sample` is a processed batch of one."""
    policy = build_trainable(context.config, context.precision, meta=True)
    footprint = state_footprint(context, policy)
    if context.layout.uses_fsdp:
        footprint.on_device["gathered weights and gradients"] = _gathered(
            policy, context.layout, context.precision
        )
    footprint.on_device["activations"] = _activations(context, policy, sample)
    return footprint


def state_footprint(context: RunContext, policy: Policy) -> Footprint:
    """What doesn't depend on the batch, and is exact."""
    config, layout = context.config, context.layout
    trainable = _bytes(weight for weight in policy.parameters() if weight.requires_grad)
    unsharded = _unsharded(policy)
    state = {
        "weights": (_bytes(policy.parameters()) - unsharded) / layout.shards,
        "gradients": trainable / layout.shards,
        "optimizer": _bytes(Optimizer(policy, config.optimizer).state.values()) / layout.shards,
        "average (EMA)": trainable * bool(config.ema.enable) / layout.shards,
    }
    checkpoint = (sum(state.values()) - state["gradients"]) * layout.shards + unsharded
    on_device = {} if layout.cpu_offload else dict(state)
    on_device["weights"] = on_device.get("weights", 0) + unsharded
    return Footprint(on_device, sum(state.values()) * layout.cpu_offload, checkpoint)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _unsharded(policy: Policy) -> int:
    return _bytes(weight for module in policy.skippable() for weight in module.parameters())


def _gathered(policy: Policy, layout: Layout, precision: Precision) -> int:
    """The root, the unit at work and the one prefetched, and the whole gradients of the root and of a unit."""
    units = sharded_units(policy)
    root = _bytes(policy.parameters()) - _unsharded(policy) - sum(_bytes(unit.parameters()) for unit in units)
    itemsize = precision.dtype.itemsize if policy.units_take_cast_weights else 4
    sizes = sorted(sum(weight.numel() for weight in unit.parameters()) * itemsize for unit in units)
    gradients = [_bytes(weight for weight in unit.parameters() if weight.requires_grad) for unit in units]
    return 2 * root + sum(sizes[-2:] if layout.reshard_after_forward else sizes) + max(gradients, default=0)


def _activations(context: RunContext, policy: Policy, sample: Batch) -> int:
    """The peak of a forward and a backward pass, with each gradient dropped once it is whole."""
    draws = draw(policy.loss_draws(), seed=0, step=0, first=0, count=1)
    if context.layout.recompute:
        for unit in policy.units() or [policy]:
            unit.forward = recomputed(unit.forward)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in policy.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                fake = torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                setattr(module, name, fake)
                if fake.requires_grad:
                    fake.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        with LiveBytes(apart_from=policy.parameters()) as live:
            batch, noise = (_repeated(one, context.batching.size) for one in (sample, draws))
            with replace(context.precision, device_type="cpu").autocast(
                keep_casts=not context.layout.recompute
            ):
                outputs = policy(batch, noise)
            torch.stack([outputs[name] for name in policy.loss_terms()]).sum().backward()
    return live.peak


def _repeated(one: Batch, size: int) -> Batch:
    return {
        key: torch.empty(size, *value.shape[1:], dtype=value.dtype)
        if isinstance(value, Tensor)
        else value * size
        for key, value in one.items()
    }


class LiveBytes(TorchDispatchMode):
    """Follows the memory that the operations inside it allocate."""

    def __init__(self, apart_from: Iterable[Tensor]) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in apart_from)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)
