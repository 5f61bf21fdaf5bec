"""Swaps the CPU kernels into a plain model. `python -m benchmarks.kernels` measures what each one gains."""

import re
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from paceline.device.kernels import conv2d, dropout, linear, mish, needed_tokens, temporal

Model = TypeVar("Model", bound=nn.Module)

LAYERS: dict[Callable[..., Tensor], type[nn.Module]] = {
    nn.Conv1d.forward: temporal.Conv1d,
    nn.ConvTranspose1d.forward: temporal.ConvTranspose1d,
    nn.Dropout.forward: dropout.Dropout,
    nn.GroupNorm.forward: temporal.GroupNorm,
    nn.Linear.forward: linear.Linear,
    nn.Mish.forward: mish.Mish,
}
"""By `forward`, so that a subclass that computes something else is left alone."""

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "conv2d": conv2d.conv2d,
    "linear": linear.linear,
    "scaled_dot_product_attention": dropout.attention,
    "update_tokens": needed_tokens.update_tokens,
}
"""Where torch has no layer for the job, a module holds the plain function as an attribute of this name."""

# The linear layers with large products. Taking in others would change the rounding of stored runs.
_TRANSFORMER_LAYERS = re.compile(r"(attention|feedforward|self_attn|mlp)\.|^projector")


def use_cpu_kernels(model: Model) -> Model:
    """In place, with the same parameters and names. Each kernel checks its input, so the model may still move."""
    for name, module in model.named_modules():
        fast = LAYERS.get(type(module).forward)
        if fast and (fast is not linear.Linear or _TRANSFORMER_LAYERS.search(name)):
            module.__class__ = fast
        for attribute in FUNCTIONS.keys() & vars(module).keys():
            setattr(module, attribute, FUNCTIONS[attribute])
    return model
