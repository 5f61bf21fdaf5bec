import pytest

from tests.data.streaming.support import write_images, write_uneven, write_v2
from tests.mock_hub import serve_hub


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A function from the name of a layout to a dataset, which is written when it is first asked for."""
    folder = tmp_path_factory.mktemp("large")
    writers = {"uneven": (write_uneven, 180), "v2": (write_v2, 120), "images": (write_images, 180)}
    writers["small"] = write_uneven, 24

    def root(name):
        write, count = writers[name]
        return folder / name if (folder / name).exists() else write(folder / name, count)

    return root


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def small(hub, large):
    hub.publish("me/small", large("small"), repo_type="dataset")
    return large("small")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "streams"
