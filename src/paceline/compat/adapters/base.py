"""What an adapter can say about a policy. Importing one imports no torch, since flags are read through it."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]
TOKENIZER = "tokenizer"
"""The subfolder of a checkpoint that holds it."""


def step(registry_name: str, **config: Any) -> Json:
    """One step of a LeRobot processor."""
    return {"registry_name": registry_name, "config": config}


def rewrite(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each (regular expression, replacement) in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


class Adapter:
    """`config` is the policy's config class in each method, and `name` a key of our `state_dict()`."""

    older_steps: ClassVar[tuple[str, ...]] = ()
    """Processor steps of earlier LeRobot releases that mean the same as ours."""
    idle_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that only choose a kernel, or that LeRobot saves for this policy and never reads."""

    def read_config(self, fields: Json) -> Json:
        """The fields of a config.json of any LeRobot release -> ours."""
        return fields

    def write_config(self, fields: Json) -> Json:
        """Our fields -> those that LeRobot accepts."""
        return fields

    def stored_name(self, config: Any, name: str) -> str:
        return name

    def current_name(self, stored: str) -> str:
        """What today's LeRobot calls a tensor that a checkpoint of any release calls `stored`."""
        return stored

    def stored_form(self, name: str, tensor: "Tensor") -> "Tensor":
        """Our tensor in LeRobot's shape."""
        return tensor

    def our_form(self, name: str, tensor: "Tensor", saved_config: Any, config: Any) -> "Tensor":
        """The inverse, for a policy that may have fewer cameras than the saved one. Works on meta tensors."""
        return tensor

    def source_name(self, name: str, saved_config: Any, config: Any) -> str:
        """The stored tensor that `name` starts from."""
        return self.stored_name(config, name)

    def extra_weights(self, config: Any, weights: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Tensors that LeRobot's model holds and ours doesn't, under its names."""
        return {}

    def is_extra(self, stored: str, saved_config: Any, config: Any) -> bool:
        """Whether we have no use for a stored tensor."""
        return False

    def input_steps(self, config: Any, device: Json, normalizer: Json) -> list[Json]:
        """The preprocessor's steps after renaming and batching."""
        return [device, normalizer]

    def output_steps(self, config: Any) -> list[Json]:
        """The postprocessor's steps between unnormalizing and moving to the CPU."""
        return []
