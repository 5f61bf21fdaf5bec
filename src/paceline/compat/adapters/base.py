"""What an adapter can say about a policy. Importing one imports no torch, since flags are read through it."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from paceline.policies.relative import is_relative

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]
Weights = Mapping[str, "Tensor"]
Renames = tuple[tuple[str, str], ...]
RELATIVE_FIELDS = ("use_relative_actions", "relative_exclude_joints", "action_feature_names")
TOKENIZER = "tokenizer"
"""The subfolder of a checkpoint that holds it."""


def step(registry_name: str, **config: Any) -> Json:
    """One step of a LeRobot processor."""
    return {"registry_name": registry_name, "config": config}


def relative_step(config: Any) -> Json:
    return step(
        "relative_actions_processor",
        enabled=config.use_relative_actions,
        exclude_joints=config.relative_exclude_joints,
        action_names=config.action_feature_names,
    )


def absolute_step(config: Any) -> Json:
    return step("absolute_actions_processor", enabled=config.use_relative_actions)


def rewrite(name: str, rules: Renames) -> str:
    """Apply each (regular expression, replacement) in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


class Adapter:
    """`config` is the policy's config class in each method, and `name` a key of our `state_dict()`."""

    names: ClassVar[Renames] = ()
    """From our names of tensors to LeRobot's."""
    older_names: ClassVar[Renames] = ()
    """From those in a checkpoint of any release to those of today's LeRobot."""
    pointwise: ClassVar[Mapping[str, int]] = {}
    """Linear weights that are convolutions in LeRobot: how the name ends -> the kernel's number of axes."""
    unused: ClassVar[tuple[str, ...]] = ()
    """How the names end of stored tensors that we have no use for."""
    older_steps: ClassVar[tuple[str, ...]] = ()
    """Processor steps of earlier LeRobot releases that mean the same as ours."""
    idle_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that only choose a kernel, or that LeRobot saves for this policy and never reads."""
    step_fields: ClassVar[tuple[str, ...]] = ()
    """Fields of ours that LeRobot's config lacks, and that its processors' steps hold."""
    training_fields: ClassVar[tuple[str, ...]] = ()
    """Fields of ours that LeRobot lacks and acts the same without. Only our file of the run's settings holds them."""

    def read_config(self, fields: Json) -> Json:
        """The fields of a config.json of any LeRobot release -> ours."""
        return fields

    def write_config(self, fields: Json) -> Json:
        """Our fields -> those that LeRobot accepts."""
        return fields

    def stored_name(self, config: Any, name: str, saved_config: Any = None) -> str:
        """In a checkpoint of this policy, or in one that was saved with `saved_config`."""
        return rewrite(name, self.names)

    def stored_form(self, name: str, tensor: "Tensor") -> "Tensor":
        """Our tensor in LeRobot's shape."""
        axes = next((count for ending, count in self.pointwise.items() if name.endswith(ending)), 0)
        return tensor.view(*tensor.shape, *[1] * axes) if axes else tensor

    def our_form(self, name: str, tensor: "Tensor", saved_config: Any, config: Any) -> "Tensor":
        """The inverse, for a policy that may have fewer cameras than the saved one. Works on meta tensors."""
        return tensor.flatten(1) if name.endswith(tuple(self.pointwise)) else tensor

    def extra_weights(self, config: Any, weights: Weights) -> Weights:
        """Tensors that LeRobot's model holds and ours doesn't, under its names."""
        return {}

    def is_unused(self, stored: str, saved_config: Any, config: Any) -> bool:
        return stored.endswith(self.unused)

    def input_steps(self, config: Any, device: Json, normalizer: Json) -> list[Json]:
        """The preprocessor's steps after renaming and batching."""
        return [device, relative_step(config), normalizer] if is_relative(config) else [device, normalizer]

    def output_steps(self, config: Any) -> list[Json]:
        """The postprocessor's steps between unnormalizing and moving to the CPU."""
        return [absolute_step(config)] if is_relative(config) else []
