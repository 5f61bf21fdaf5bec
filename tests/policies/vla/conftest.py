import pytest

from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import CAMERAS, TASKS, VLAS, write_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vla") / "vlm")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """16 frames from two cameras, with three tasks."""
    root = tmp_path_factory.mktemp("vla") / "data"
    return make_dataset(root, lengths=(5, 4, 7), cameras=tuple(CAMERAS), size=(24, 40), tasks=TASKS)


@pytest.fixture(scope="session")
def bases(tmp_path_factory, vlm):
    """A checkpoint of each VLA to fine-tune."""
    return {kind: write_base(tmp_path_factory.mktemp(kind), kind, vlm) for kind in VLAS}


@pytest.fixture(scope="module", autouse=True)
def offline():
    """A name that falls back to a published model's must fail, and not be fetched. Ranks inherit this."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield
