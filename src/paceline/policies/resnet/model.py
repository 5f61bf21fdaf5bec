"""A ResNet up to its last feature map, equal to torchvision's, which takes seconds to import."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.resnet.config import RESNETS

Norm = Callable[[int], nn.Module]


class FrozenBatchNorm(nn.Module):
    """BatchNorm with fixed statistics and gains: a scale and a shift for each channel."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((channels,), value))

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return scale, self.bias - self.running_mean * scale


def group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels // 16, channels)


class ConvNorm(nn.Module):
    def __init__(
        self, channels_in: int, channels: int, size: int, norm: Norm, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.stride, self.dilation = stride, dilation
        self.conv2d = F.conv2d  # an attribute so that, like a layer, it can be replaced from outside
        self.weight = nn.Parameter(torch.empty(channels, channels_in, size, size))
        self.norm = norm(channels)
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.norm, FrozenBatchNorm):
            # Scaling the kernel spares two passes over the much larger feature map.
            scale, shift = self.norm.scale_and_shift()
            return self._convolve(x, self.weight * scale[:, None, None, None], shift)
        return self.norm(self._convolve(x, self.weight, None))

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """(B, C, H, W) -> (B, C', H / stride, W / stride)"""
        size, stride = weight.shape[-1], self.stride
        if size > 1:
            return self.conv2d(x, weight, bias, stride, self.dilation * (size // 2), self.dilation)
        # As a convolution, a 1×1 kernel's channels-last gradient has strides that DDP warns about, and with
        # a stride oneDNN's backward pass can crash.
        pixels = x[:, :, ::stride, ::stride].permute(0, 2, 3, 1).contiguous()
        return F.linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)


class Stem(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.conv = ConvNorm(3, 64, 7, norm, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        return F.relu(F.max_pool2d(self.conv(images), 3, stride=2, padding=1))  # (B, 64, H / 4, W / 4)


class Block(nn.Module):
    def __init__(
        self, channels_in: int, width: int, norm: Norm, *, bottleneck: bool, stride: int, dilation: int
    ) -> None:
        super().__init__()
        self.channels = 4 * width if bottleneck else width
        if bottleneck:
            convs = [
                ConvNorm(channels_in, width, 1, norm),
                ConvNorm(width, width, 3, norm, stride, dilation),
                ConvNorm(width, self.channels, 1, norm),
            ]
        else:
            convs = [ConvNorm(channels_in, width, 3, norm, stride), ConvNorm(width, width, 3, norm)]
        self.convs = nn.ModuleList(convs)
        keeps_shape = stride == 1 and channels_in == self.channels
        self.shortcut = (
            nn.Identity() if keeps_shape else ConvNorm(channels_in, self.channels, 1, norm, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.convs
        residual = x
        for conv in hidden:
            residual = conv(residual).relu_()
        return (last(residual) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Images (B, 3, H, W) -> features (B, channels, H/32, W/32), or H/16 and W/16 when dilated."""

    def __init__(self, name: str, norm: Norm, *, dilated: bool = False) -> None:
        super().__init__()
        self.name = name
        architecture = RESNETS[name]
        self.stem = Stem(norm)
        self.stages = nn.Sequential()
        self.channels = 64
        for level, depth in enumerate(architecture.blocks):
            dilates = dilated and level == 3
            stage = nn.Sequential()
            for index in range(depth):
                block = Block(
                    self.channels,
                    64 * 2**level,
                    norm,
                    bottleneck=architecture.bottleneck,
                    stride=2 if level > 0 and index == 0 and not dilates else 1,
                    dilation=2 if dilates and index > 0 else 1,
                )
                stage.append(block)
                self.channels = block.channels
            self.stages.append(stage)

    def forward(self, images: Tensor) -> Tensor:
        # One layout whatever the loader's, since the layout selects the kernels and so the rounding.
        return self.stages(self.stem(images.contiguous(memory_format=torch.channels_last)))

    def units(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Stem | Block)]
