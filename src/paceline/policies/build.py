"""From a config, or a caller's module, to a bare policy."""

import contextlib
from collections.abc import Iterator

from torch import nn

from paceline.config.module import ModuleConfig
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.policies.interface import Policy
from paceline.policies.module import ModulePolicy


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")` this leaves buffers real, since no checkpoint holds the derived ones."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def build_policy(config: PolicyConfig, meta: bool) -> Policy:
    with parameters_on_meta() if meta else contextlib.nullcontext():
        policy = config.build()
    if not isinstance(policy, Policy):
        raise UserError(f"{type(config).__name__}.build returns no paceline.Policy. Subclass that.")
    policy.config = config
    return policy


def as_policy(model: nn.Module, config: PolicyConfig) -> Policy:
    if isinstance(config, ModuleConfig) or not isinstance(model, Policy):
        return ModulePolicy(model, config)
    model.config = config
    return model
