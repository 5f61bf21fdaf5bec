"""Forms of a few layers that ONNX Runtime runs faster on a CPU. Each computes what the standard layer does.

Features lie channels last, so that patches are gathered a pixel at a time. The runtime cancels the transposes
between neighbours, and works out all that depends on the weights alone when it loads the file.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.kernels.winograd import winograd

_MIN_PIXELS = 256  # with fewer, reading the larger kernel takes longer than the multiplications that it saves


class TemporalConv(nn.Conv1d):
    """One matrix product, for which the runtime packs the weights once."""

    def forward(self, x: Tensor) -> Tensor:
        (size,), (stride,), padding = self.kernel_size, self.stride, int(self.padding[0])
        (steps,) = x.mT
        if (size, stride) != (1, 1):
            places = np.arange(0, len(steps) + 2 * padding - size + 1, stride)[:, None] + np.arange(size)
            steps = _take(F.pad(steps, (0, 0, padding, padding)), places).flatten(1)
        return F.linear(steps, self.weight.mT.flatten(1), self.bias).T[None]


class Mish(nn.Mish):
    def forward(self, x: Tensor) -> Tensor:
        sigmoid = x.sigmoid()
        gate = sigmoid * (2 - sigmoid)
        return x * (gate / (2 - gate))


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Tensor:
    """Winograd's form, with a quarter of the multiplications."""
    count, channels, height, width = x.shape
    if (weight.shape[-1], stride, padding, dilation) != (3, 1, 1, 1) or height * width < _MIN_PIXELS:
        return F.conv2d(x, weight, bias, stride, padding, dilation)
    tile = 4 if height * width >= 4 * _MIN_PIXELS else 3
    spread, taps, gather = (torch.tensor(np.kron(each, each), dtype=x.dtype) for each in winograd(tile, 3))
    to_tiles, from_tiles = _tiling(count, height, width, tile)
    pixels = F.pad(x.permute(0, 2, 3, 1).flatten(0, 2), (0, 0, 0, 1))
    inputs = (spread @ _take(pixels, to_tiles).flatten(1)).view(len(taps), -1, channels)
    kernels = (taps @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(len(taps), channels, -1)
    tiles = gather @ (inputs @ kernels).flatten(1)
    output = _take(tiles.view(-1, len(weight)), from_tiles)
    return (output if bias is None else output + bias).permute(0, 3, 1, 2)


def _tiling(count: int, height: int, width: int, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixel at each (y, x, tile), with the one after the last for padding; and the reverse, without margins."""
    pixels = np.arange(count * height * width).reshape(count, height, width)
    margins = (0, 0), (1, 1 + -height % tile), (1, 1 + -width % tile)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(pixels, margins, constant_values=pixels.size), (tile + 2, tile + 2), axis=(1, 2)
    )
    tiles = windows[:, ::tile, ::tile].transpose(3, 4, 0, 1, 2)
    order = tiles[1:-1, 1:-1].ravel().argsort()[: pixels.size]
    return tiles.reshape((tile + 2) ** 2, -1), order.reshape(pixels.shape)


def _take(rows: Tensor, places: np.ndarray) -> Tensor:
    return F.embedding(torch.tensor(places, dtype=torch.int32), rows)


def use_cpu_layers(model: nn.Module) -> None:
    """In place. The model then takes batches of one, and is good for tracing only."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d):
            module.__class__ = TemporalConv
        elif isinstance(module, nn.Mish):
            module.__class__ = Mish
        elif "conv2d" in vars(module):
            vars(module)["conv2d"] = conv2d
