import pytest

from tests.vla.tiny import write_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vla") / "vlm")
