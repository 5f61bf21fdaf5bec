"""torch's fused update rules, applied to this rank's shards.

The state is kept by parameter name and exists from the start, so that a checkpoint is the same under every
layout. Unscaling, clipping and the skipping of a step all happen inside the fused kernel.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from paceline.config.optimizer import OptimizerConfig
from paceline.distributed.shards import local, sum_over_shards
from paceline.errors import UserError
from paceline.optim.master_weights import cast_all, in_buckets
from paceline.optim.muon import muon_update
from paceline.optim.name_patterns import matching
from paceline.policies.interface import Policy

_SLOTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum",), "muon": ("momentum",)}
_WIDENED_AT_ONCE = 2**26
_IGNORE_DIVISOR_AND_SKIP = ("mps",)
"""Devices whose fused kernels take these and do nothing with them, before pytorch#186360."""


def _rates_by_name(policy: nn.Module, patterns: dict[str, float]) -> dict[str, float]:
    """Each parameter's rate from the first pattern that matches it. A preset's pattern may be left with none."""
    preset = policy.config.optimizer_preset().lr_by_name if patterns and isinstance(policy, Policy) else None
    parameters = dict(policy.named_parameters())
    rates: dict[str, float] = {}
    for pattern, rate in patterns.items():
        names = matching(pattern, parameters, "optimizer.lr_by_name")
        rates = dict.fromkeys(names, rate) | rates
        applied = {rates[name] if parameters[name].requires_grad else 0 for name in names}
        if rate not in applied and pattern not in (preset or {}):
            raise UserError(
                f"{pattern!r} in --optimizer.lr_by_name has no effect: what it matches is frozen, or an earlier "
                "pattern has it. Unfreeze that, put this pattern first, or leave it out."
            )
    return rates


class Optimizer:
    def __init__(self, policy: nn.Module, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = {name: value for name, value in policy.named_parameters() if value.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        rates = _rates_by_name(policy, config.lr_by_name or {})
        embeddings = {id(module.weight) for module in policy.modules() if isinstance(module, nn.Embedding)}

        self.state: dict[str, Tensor] = {}
        zeros = partial(torch.zeros_like, dtype=getattr(torch, config.moment_dtype or "", None))
        grouped = policy.group_settings(config) if isinstance(policy, Policy) else {}
        groups: dict[tuple[str, float, float | None], list[str]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            is_kernel = bool(config.include_convolutions) and parameter.ndim > 2
            is_matrix = is_kernel or (parameter.ndim == 2 and id(parameter) not in embeddings)
            rule = (
                "sgd" if config.type == "sgd" else "muon" if config.type == "muon" and is_matrix else "adam"
            )
            rate, decay = grouped.get(name, (config.lr or 0.0, config.weight_decay))
            groups[rule, rates.get(name, rate), decay].append(name)
            if rule != "sgd" or config.momentum:
                self.state |= {f"{name}/{slot}": zeros(parameter) for slot in _SLOTS[rule]}
            if rule == "adam":
                self.state[f"{name}/step"] = torch.zeros((), device=self.device)
        self._groups = [
            (rule, replace(config, lr=rate, weight_decay=decay), names)
            for (rule, rate, decay), names in groups.items()
        ]

    @torch.no_grad()
    def gradient_norm(self, collective_device: torch.device) -> Tensor:
        gradients = [value.grad for value in self.parameters.values() if value.grad is not None]
        parts = [local(gradient) for gradient in gradients]
        if self.device.type == "cpu":
            # On a CPU, BLAS does this several times faster than `norm`, and with less rounding.
            squares = torch.stack([part.flatten().dot(part.flatten()) for part in parts])
        else:
            squares = torch.stack(torch._foreach_norm(parts)).square()
        return sum_over_shards(squares.sum(), gradients[0], collective_device).sqrt()

    @torch.no_grad()
    def step(self, rate_factor: float | Tensor, divisor: Tensor, skip: Tensor, is_first: bool) -> None:
        """Update with the gradients divided by `divisor`, unless `skip` is 1. Then drop the gradients."""
        common = {"fused": True, "grad_scale": divisor, "found_inf": skip, "maximize": False}
        groups = self._groups
        if self.device.type in _IGNORE_DIVISOR_AND_SKIP:
            torch._foreach_div_(
                [each.grad for each in self.parameters.values() if each.grad is not None], divisor
            )
            common |= {"grad_scale": None, "found_inf": None}
            groups, divisor = [] if skip else groups, torch.ones_like(divisor)
        for rule, config, group in groups:
            names = [name for name in group if self.parameters[name].grad is not None]
            rate = (config.lr or 0.0) * rate_factor
            fused = common | {"lr": rate, "weight_decay": config.weight_decay or 0.0}
            if rule == "adam":
                update = _adam_with_narrow_moments if config.moment_dtype else _adam
                update(config, fused, *self._lists(names, "exp_avg", "exp_avg_sq", "step"))
            elif rule == "sgd":
                self._sgd(config, names, fused, is_first)
            else:
                for name in names:
                    momentum = self.state[f"{name}/momentum"]
                    muon_update(self.parameters[name], momentum, config, rate, divisor, skip)
        for parameter in self.parameters.values():
            parameter.grad = None

    def _sgd(self, config: OptimizerConfig, names: list[str], fused: dict[str, Any], is_first: bool) -> None:
        weights, gradients, *momenta = self._lists(names, *(["momentum"] if config.momentum else []))
        sgd(
            weights,
            gradients,
            [*momenta[0]] if momenta else [None] * len(names),
            momentum=config.momentum or 0.0,
            # torch.optim.SGD starts the momentum at the first gradient, undamped.
            dampening=0.0 if is_first else config.dampening or 0.0,
            nesterov=bool(config.nesterov),
            **fused,
        )

    def _lists(self, names: list[str], *slots: str) -> Iterator[list[Tensor]]:
        parameters = [self.parameters[name] for name in names]
        yield [local(parameter) for parameter in parameters]
        yield [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        for slot in slots:
            yield [local(self.state[f"{name}/{slot}"]) for name in names]


def _adam(config: OptimizerConfig, fused: dict[str, Any], *lists: list[Tensor]) -> None:
    assert config.betas is not None and config.eps is not None
    weights, gradients, means, squares, steps = lists
    adam(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        decoupled_weight_decay=config.type != "adam",
        amsgrad=False,
        beta1=config.betas[0],
        beta2=config.betas[1],
        eps=config.eps,
        **fused,
    )


def _adam_with_narrow_moments(config: OptimizerConfig, fused: dict[str, Any], *lists: list[Tensor]) -> None:
    """The same update in fp32, on a few moments at a time. They are rounded only to be stored."""
    pieces = []
    for *tensors, step in zip(*lists, strict=True):
        count = -(-tensors[0].numel() // _WIDENED_AT_ONCE)
        parts = list(zip(*(each.chunk(count) for each in tensors), strict=True)) if count > 1 else [tensors]
        # Each piece counts the step, so only the first gets the real counter.
        pieces += [((*part, step.clone() if n else step), part[0].numel()) for n, part in enumerate(parts)]
    for bucket in in_buckets(pieces, _WIDENED_AT_ONCE):
        weights, gradients, means, squares, steps = map(list, zip(*bucket, strict=True))
        wide = cast_all(means + squares, torch.float32)
        _adam(config, fused, weights, gradients, wide[: len(means)], wide[len(means) :], steps)
        torch._foreach_copy_(means + squares, wide)
