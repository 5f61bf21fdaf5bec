"""The loop of a sampler, in a form that an exported graph can hold as one loop."""

from collections.abc import Callable, Sequence

from torch import Tensor

Column = Sequence[float] | Tensor


def scan(step: Callable[..., Tensor], x: Tensor, *columns: Column) -> Tensor:
    """`x = step(x, *row)` for each row of the columns.

    `step` may do only arithmetic on a row's numbers, since an export hands them over as tensors.
    """
    for row in zip(*columns, strict=True):
        x = step(x, *row)
    return x
