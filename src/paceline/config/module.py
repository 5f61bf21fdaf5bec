"""The settings of a run whose model is an object that the caller has built."""

import copy
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from paceline.config.policy import PolicyConfig
from paceline.config.schema import hidden
from paceline.errors import UserError

if TYPE_CHECKING:
    from paceline.policies.interface import Policy


@dataclass
class ModuleConfig(PolicyConfig):
    type: ClassVar[str] = "module"

    module: Any = hidden(None)  # noqa: RUF009 (it makes a field)
    """No checkpoint can say how to build it."""

    def build(self) -> "Policy":
        from paceline.policies.module import ModulePolicy

        if self.module is None:
            raise UserError(
                "This policy is a plain nn.Module, which only your code can build. "
                "In Python, pass one as policy= to paceline.train, paceline.evaluate or paceline.load_policy."
            )
        return ModulePolicy(copy.deepcopy(self.module), self)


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
