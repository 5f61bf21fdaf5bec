"""What Paceline's own policies have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

from paceline.config.capabilities import Capabilities
from paceline.config.optimizer import OptimizerConfig
from paceline.errors import UserError
from paceline.policies.relative import RelativeActionsConfig

_PRESET = {"lr": 1e-4, "weight_decay": 0.0, "betas": (0.9, 0.999), "eps": 1e-8, "grad_clip_norm": 10.0}


@dataclass
class BuiltinConfig(RelativeActionsConfig):
    """A subclass that says `builtin = True` itself is one of ours. Any other is a user's."""

    builtin: ClassVar[bool] = True
    capabilities: ClassVar[Capabilities] = Capabilities(
        static_step=True,
        seeded_by_draws=True,
        ordered_units=True,
        resident_frames=True,
        channels_last=True,
        constant_buffers=True,
        weights_samples=True,
        loads_in_lerobot=True,
    )

    def optimizer_preset(self) -> OptimizerConfig:
        """AdamW, with each NAME from the policy's optimizer_NAME, where it has that setting."""
        own: dict[str, Any] = {name: getattr(self, f"optimizer_{name}", _PRESET[name]) for name in _PRESET}
        return OptimizerConfig(type="adamw", **own)

    def _check_chunk(self, chunk_size: int) -> None:
        if self.n_action_steps > chunk_size:
            raise UserError(
                f"--policy.n_action_steps={self.n_action_steps} is more than a chunk holds. "
                f"Use --policy.n_action_steps={chunk_size} or fewer, or a larger --policy.chunk_size."
            )

    def build(self) -> Any:
        from paceline.device.kernel_swap import use_cpu_kernels

        return use_cpu_kernels(super().build())
