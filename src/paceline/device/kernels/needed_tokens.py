"""On a CPU, work on each token by itself leaves out those that the loss doesn't depend on.

Elsewhere all are computed, since a shape that follows the data would make the host wait for the device.
"""

from collections.abc import Callable

from torch import Tensor

from paceline.device.kernels import is_eager_cpu


def update_tokens(
    update: Callable[..., Tensor], x: Tensor, attended: Tensor, needed: Tensor | None
) -> Tensor:
    """`update(x, attended)`, (B, T, width). Tokens that aren't `needed` (B, T) may keep their values."""
    if needed is None or not is_eager_cpu(x) or needed.all():
        return update(x, attended)
    rows, flat = needed.flatten().nonzero()[:, 0], x.flatten(0, 1)
    updated = update(flat.index_select(0, rows), attended.flatten(0, 1).index_select(0, rows))
    return flat.index_copy(0, rows, updated).view_as(x)
