"""Faster forms of a few layers for fp32 on a CPU. Each computes what the standard layer does.

On a GPU, under autocast and under torch.compile the standard kernels run.
"""

import torch
from torch import Tensor


def is_eager_cpu(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
    )
