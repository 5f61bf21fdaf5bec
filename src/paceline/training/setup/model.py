"""Building the policy with its first weights, and whole copies of it to evaluate."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.device.precision import Precision
from paceline.distributed.layout import Layout
from paceline.distributed.parallelize import parallelize
from paceline.distributed.shards import fill, whole
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.optim.name_patterns import matching
from paceline.policies.build import as_policy, build_policy
from paceline.policies.extra_losses import extra_losses_of
from paceline.policies.interface import Policy
from paceline.policies.module import check_module, check_result
from paceline.training.setup.extra_losses import add_extra_losses
from paceline.training.setup.lora import add_adapters

WeightSource = Callable[[Policy], Mapping[str, Tensor]]
"""Gives the weights for a policy of that shape. Only rank 0 calls it, so only rank 0 needs the files."""


def build_trainable(
    config: TrainConfig, precision: Precision, meta: bool, given: nn.Module | None = None
) -> Policy:
    """With adapters and extra losses, and with all that doesn't train frozen. A `given` model is used as it is."""
    policy = build_policy(config.policy, meta) if given is None else as_policy(given, config.policy)
    if config.peft is not None:
        add_adapters(policy, config.peft)
    add_extra_losses(policy, config)
    _freeze(policy, config.optimizer.freeze)
    if precision.name == "bf16" and policy.units_take_cast_weights:
        # Autocast would round these in every step. Doing it once halves their memory.
        for weight in nn.ModuleList(policy.units()).parameters():
            if not weight.requires_grad and weight.ndim == 2:
                weight.data = weight.data.bfloat16()
    return policy


def build_model(
    config: TrainConfig,
    weights: WeightSource | None,
    layout: Layout,
    precision: Precision,
    world: World,
    given: nn.Module | None = None,
) -> tuple[Policy, nn.Module]:
    """The policy, with the same weights on all ranks, and the module to call in its place."""
    loaded_elsewhere = weights is not None or not world.is_main
    meta = layout.uses_fsdp or (config.policy.large and loaded_elsewhere)
    with world.patient():
        if weights is None and given is None and config.policy.large:
            # Before gigabytes are allocated.
            build_trainable(config, precision, meta=True).check_fresh_start()
        torch.manual_seed(config.seed)
        policy = build_trainable(config, precision, meta, given)
        if not config.policy.builtin:
            check_module(policy, layout.uses_fsdp)
            policy.register_forward_hook(check_result)
        source = None
        if world.is_main and weights is not None:
            source = weights(policy)
        elif world.is_main:
            source = (
                policy.state_dict() if given is not None else _fresh_weights(config, None if meta else policy)
            )
        heads = {}
        if config.extra_losses:
            check_module(nn.ModuleDict(dict(extra_losses_of(policy).named_children())), layout.uses_fsdp)
            heads = {name: value.clone() for name, value in extra_losses_of(policy).own_state().items()}
        model = parallelize(policy, layout, precision, world)
    # Ranks wait for rank 0's downloads here, where waiting costs the devices nothing.
    world.barrier()
    if meta or weights is not None or world.size > 1:
        fill(world, policy.state_dict(), source)
    if heads:
        fill(world, extra_losses_of(policy).own_state(), heads)
    _start_training(policy)
    return policy, model


@torch.no_grad()
def whole_copy(config: PolicyConfig, weights: Mapping[str, Tensor], world: World) -> Policy:
    """For evaluation, where ranks take different numbers of steps and a sharded model would deadlock."""
    with world.patient():
        policy = build_policy(config, meta=config.large)
    world.mark("the gathering of weights")
    policy.load_state_dict({name: whole(value) for name, value in weights.items()}, assign=True)
    return policy.to(world.device).eval()


def _start_training(policy: Policy) -> None:
    policy.train()
    for module in policy.modules():
        # Otherwise its statistics, and so the output of a frozen backbone, would still drift.
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            module.train(module.weight.requires_grad)


def _fresh_weights(config: TrainConfig, policy: Policy | None) -> Mapping[str, Tensor]:
    if policy is None:
        torch.manual_seed(config.seed)
        policy = build_policy(config.policy, meta=False)
    policy.load_backbones()
    return policy.state_dict()


def _freeze(policy: Policy, patterns: list[str]) -> None:
    parameters = dict(policy.named_parameters())
    for pattern in patterns:
        for name in matching(pattern, parameters, "optimizer.freeze"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("Every parameter is frozen, so nothing would train. Narrow --optimizer.freeze.")
