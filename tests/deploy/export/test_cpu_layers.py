import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paceline.deploy.export.cpu_layers import conv2d, use_cpu_layers


@pytest.mark.parametrize("size", [(15, 20), (16, 16), (33, 35), (32, 40), (4, 4)])
@pytest.mark.parametrize("geometry", [(1, 1, 1), (2, 1, 1), (1, 2, 2)])
def test_a_convolution_is_the_plain_one(size, geometry):
    x, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in [(2, 3, *size), (5, 3, 3, 3), 5])
    torch.testing.assert_close(conv2d(x, weight, bias, *geometry), F.conv2d(x, weight, bias, *geometry))


@pytest.mark.parametrize("size, stride", [(1, 1), (3, 2), (5, 1)])
def test_layers_over_time_are_the_plain_ones(size, stride):
    plain = nn.Sequential(nn.Conv1d(3, 4, size, stride, size // 2), nn.Mish()).double()
    use_cpu_layers(fast := copy.deepcopy(plain))
    assert all(type(ours) is not type(theirs) for ours, theirs in zip(fast, plain, strict=True))
    x = 10 * torch.randn(1, 3, 8, dtype=torch.float64)
    torch.testing.assert_close(fast(x), plain(x))
