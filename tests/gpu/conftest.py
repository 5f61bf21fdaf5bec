"""Each test that takes `world` runs on a GPU under `make test-gpu`, and on the CPU otherwise."""

from unittest import mock

import pytest
import torch

from paceline.distributed.world import World
from paceline.launch.placement import Placement
from tests.gpu.support import as_on_a_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def world(request):
    device = torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    with as_on_a_gpu(device):
        yield World(Placement(), device)


@pytest.fixture(autouse=True)
def needs_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU, so nothing was tested on one")


@pytest.fixture(autouse=True)
def offline():
    with mock.patch.dict("os.environ", HF_HUB_OFFLINE="1"):
        yield
