"""Torch's real CUDA host code, on a mock that shows no values and no GPU times. `make test-null-gpu` loads it."""

import pytest

from benchmarks.gpu import null_gpu
from benchmarks.gpu.synthetic import write_vlm
from tests.data.synthetic import make_dataset


@pytest.fixture(scope="package", autouse=True)
def loaded():
    if not null_gpu.is_loaded():
        pytest.skip(null_gpu.obstacle() or "The null GPU isn't loaded. Use make test-null-gpu")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """With prompts of two lengths, so that some are padded."""
    root, tasks = tmp_path_factory.mktemp("null_gpu") / "data", ("Lift the cube", "Open the lid now")
    return make_dataset(root, lengths=(5, 5, 8), size=(40, 40), tasks=tasks)


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("null_gpu") / "vlm", tiny=True)
