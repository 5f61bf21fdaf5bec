"""What Paceline's own policies have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

from paceline.config.capabilities import Capabilities
from paceline.config.policy import PolicyConfig


@dataclass
class BuiltinConfig(PolicyConfig):
    """A subclass that says `builtin = True` itself is one of ours. Any other is a user's."""

    builtin: ClassVar[bool] = True
    capabilities: ClassVar[Capabilities] = Capabilities(
        static_step=True,
        seeded_by_draws=True,
        ordered_units=True,
        resident_frames=True,
        channels_last=True,
        constant_buffers=True,
        loads_in_lerobot=True,
    )

    def build(self) -> Any:
        from paceline.device.kernel_swap import use_cpu_kernels

        return use_cpu_kernels(super().build())
