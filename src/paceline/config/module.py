"""The settings of a run whose model is an object that the caller has built."""

import copy
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from paceline.config.capabilities import Capabilities, Implementation
from paceline.config.fields.schema import hidden
from paceline.config.policy import PolicyConfig, RunFacts
from paceline.errors import UserError


@dataclass
class ModuleConfig(PolicyConfig, prefix="policy."):
    type: ClassVar[str] = "module"
    # It may draw noise of its own, which would depend on the rest of the batch.
    capabilities = Capabilities(batched_rollouts=False)
    implementation = Implementation(model="paceline.policies.module:from_config")
    takes_any_items = True

    module: Any = hidden(None)  # noqa: RUF009 (it makes a field)
    """No checkpoint can say how to build it."""

    @property
    def display_name(self) -> str:
        return type(self.module).__name__

    def for_run(self, run: RunFacts) -> Self:
        """Training may shard or compile the module itself, so whole copies are made from this one."""
        return replace(self, module=None if self.module is None else copy.deepcopy(self.module).cpu())


def with_module(config: PolicyConfig, module: Any) -> PolicyConfig:
    """The settings under which `module`, the caller's `policy=`, runs."""
    from torch import nn

    if not isinstance(module, nn.Module):
        raise UserError(
            f"policy= takes an instance of nn.Module, not {type(module).__name__}. "
            "A PolicyConfig goes into the config, as its field policy."
        )
    if isinstance(config, ModuleConfig):
        return replace(config, module=module)
    if type(config) is not PolicyConfig:
        raise UserError(f"{type(config).__name__} builds its own model. Leave out either that or policy=.")
    return ModuleConfig(**{each.name: getattr(config, each.name) for each in fields(config)}, module=module)
