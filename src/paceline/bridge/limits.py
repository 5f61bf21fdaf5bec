"""What a bridged policy doesn't get: Paceline can't see where its blocks are, or what its forward changes."""

from typing import Any

from paceline.config.parallel import CompileConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError

CAVEATS = {
    "topology": "NOT the same run on another number of ranks: the policy draws its own noise, and takes its own means",
    "bridge": "LeRobot's own model and processors, so steps may wait for the device, and nothing frozen is cached;\n"
    f"{'':10} a resume is exact only if the model keeps its state in parameters and buffers",
}
"""Rows for the banner."""


def bridged_layout(config: TrainConfig, shards: bool, launcher_recomputes: bool) -> dict[str, Any]:
    """The changes to a layout. The policy's own compile_model and gradient_checkpointing are left to it."""
    accelerator = config.accelerator
    asked = {
        "FSDP and CPU offload": shards,
        "--accelerator.compile": accelerator.compile.enable,
        "activation checkpointing": launcher_recomputes
        or accelerator.activation_checkpointing.mode == "full",
    }
    for feature, is_asked in asked.items():
        if is_asked:
            raise UserError(
                f"{config.policy.type} is LeRobot's own model, to which Paceline can't apply {feature}. "
                "Train with plain DDP, and see whether the policy has such a setting of its own."
            )
    return {"recompute": False, "compile": CompileConfig()}
