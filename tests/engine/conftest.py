import pytest

from tests.data.synthetic import make_dataset


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """36 frames with no camera, in episodes so short that most windows are padded."""
    return make_dataset(tmp_path_factory.mktemp("vectors") / "data", cameras=(), env_state=True)


@pytest.fixture(scope="session")
def two_cameras(tmp_path_factory):
    cameras = ("observation.images.top", "observation.images.wrist")
    return make_dataset(tmp_path_factory.mktemp("cameras") / "data", cameras=cameras, size=(40, 40))
