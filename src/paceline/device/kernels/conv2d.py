"""A ResNet's convolutions, with gradients from matrix products.

oneDNN's weight gradient reaches a third of a CPU's peak rate, and Winograd's form needs a quarter of the
multiplications for both gradients of a 3×3 kernel. The forward pass stays with oneDNN: there, larger
rounding errors would put more ReLUs on the other side of zero. Inside this file images are (B, H, W, C).
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.device.kernels import is_eager_cpu
from paceline.device.kernels.onednn import faster_products
from paceline.device.kernels.winograd import transform_kernel, winograd

_MIN_PIXELS = 128  # with fewer, transforming the kernel costs more than it saves
_CHUNK = 2**20  # numbers that are transformed at a time, so that they stay in the cache


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Tensor:
    keeps_size = dilation == 1 and padding == weight.shape[-1] // 2
    if keeps_size and is_eager_cpu(x) and x.numel() // x.shape[1] >= _MIN_PIXELS:
        return _Convolution.apply(x, weight, bias, stride)
    return F.conv2d(x, weight, bias, stride, padding, dilation)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.stride = stride
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stride = ctx.saved_tensors, ctx.stride
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        size, images, grads = weight.shape[-1], x.permute(0, 2, 3, 1), grad.permute(0, 2, 3, 1)
        grad_x = grad_weight = None
        if (size, stride) == (3, 1):
            with faster_products():
                grad_images, grad_weight = _winograd_gradients(images, weight, grads)
            grad_x = grad_images.permute(0, 3, 1, 2)
        else:
            if needs_x:
                geometry = [stride] * 2, [size // 2] * 2, [1, 1], False, [0, 0], 1
                grad_x, _, _ = torch.ops.aten.convolution_backward(
                    grad, x, weight, None, *geometry, [True, False, False]
                )
            if needs_weight:
                with faster_products():
                    grad_weight = _weight_gradient(images, grads, size, stride)
        return grad_x, grad_weight, grads.sum((0, 1, 2)) if needs_bias else None, None


def _weight_gradient(images: Tensor, grads: Tensor, size: int, stride: int) -> Tensor:
    total = grads.new_zeros(grads.shape[3], size * size * images.shape[3])
    count = max(1, _CHUNK // images[0].numel())
    for image, grad in zip(images.split(count), grads.split(count), strict=True):
        patches = F.pad(image, (0, 0, *[size // 2] * 4)).unfold(1, size, stride).unfold(2, size, stride)
        rows = max(1, _CHUNK // patches[0, 0].numel())  # one large image's patches outgrow the cache
        for band, part in zip(patches.split(rows, dim=1), grad.split(rows, dim=1), strict=True):
            total.addmm_(part.flatten(0, 2).T, band.permute(0, 1, 2, 4, 5, 3).reshape(-1, total.shape[1]))
    return total.view(len(total), size, size, -1).permute(0, 3, 1, 2).contiguous()


@cache
def _transforms(tile: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    spread, taps, gather = winograd(tile, 3)
    return tuple(torch.from_numpy(np.kron(each, each)).to(dtype) for each in (spread, taps[:, ::-1], gather))


def _winograd_gradients(images: Tensor, weight: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """The input's gradient is the output's, convolved with the flipped kernel; the kernel's is its adjoint."""
    batch, height, width, channels = images.shape
    tile = min((4, 3), key=lambda side: -(-height // side) * -(-width // side) * (side + 2) ** 2)
    spread, taps, gather = _transforms(tile, images.dtype)
    rows, columns = -(-height // tile), -(-width // tile)
    kernels = transform_kernel(taps, weight)
    grad_kernels = kernels.new_empty(kernels.shape)
    grad_images = images.new_empty(batch, rows * tile, columns * tile, channels)

    count = max(1, _CHUNK // images[0].numel())
    for first in range(0, batch, count):
        chunk = slice(first, first + count)
        outer = _to_products(spread, grads[chunk], tile, margin=1)
        inner = _to_products(gather.T, images[chunk], tile, margin=0)
        grad_kernels.baddbmm_(outer.mT, inner, beta=1 if first else 0)
        tiles = _tiles(grad_images[chunk], tile, margin=0)
        tiles.copy_((gather @ torch.bmm(outer, kernels, out=inner).flatten(1)).view(tiles.shape))
    grad_weight = (taps.T @ grad_kernels.flatten(1)).view(3, 3, -1, channels).permute(2, 3, 0, 1)
    return grad_images[:, :height, :width], grad_weight.contiguous()


def _tiles(images: Tensor, tile: int, margin: int) -> Tensor:
    """A view (y, x, B, row, column, C) of the tiles, each with a margin around it."""
    side = tile + 2 * margin
    return images.unfold(1, side, tile).unfold(2, side, tile).permute(4, 5, 0, 1, 2, 3)


def _to_products(matrix: Tensor, images: Tensor, tile: int, margin: int) -> Tensor:
    """(B, H, W, C) -> (products, B × tiles, C)"""
    _, height, width, channels = images.shape
    padding = (0, 0, margin, margin + -width % tile, margin, margin + -height % tile)
    tiles = _tiles(F.pad(images, padding) if any(padding) else images, tile, margin)
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(len(matrix), -1, channels)
