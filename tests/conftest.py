import os
import signal

import pytest

# Test workers and ranks already outnumber the cores, and results that are compared bit for bit need equal threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Under nohup the commands that tests start would ignore SIGHUP too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# Seconds for a test with its fixtures, by marker. They are there to end a hang, and leave room for a busy machine.
TIMEOUT = 600
LONGER_TIMEOUTS = dict.fromkeys(["slow", "oracle", "hosts", "slurm", "gpu", "install"], 1800)
LONGER_TIMEOUTS |= dict.fromkeys(["kills", "full_size"], 3600)


def pytest_collection_modifyitems(config, items):
    # A borrowed GPU machine may lack the plugin, and a marker would override the user's --timeout.
    if not config.pluginmanager.hasplugin("timeout") or config.getoption("timeout") is not None:
        return
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if "timeout" not in markers:
            seconds = max((LONGER_TIMEOUTS.get(name, TIMEOUT) for name in markers), default=TIMEOUT)
            item.add_marker(pytest.mark.timeout(seconds))


@pytest.fixture(scope="session", autouse=True)
def own_frame_cache(tmp_path_factory):
    """Tests leave the user's frame cache alone, but share the user's downloaded models."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """36 frames with no camera, in episodes so short that most windows are padded."""
    from tests.data.synthetic import make_dataset  # here, since a borrowed GPU machine may lack its libraries

    return make_dataset(tmp_path_factory.mktemp("vectors") / "data", cameras=(), env_state=True)


@pytest.fixture(scope="session")
def two_cameras(tmp_path_factory):
    from tests.data.synthetic import make_dataset

    cameras = ("observation.images.top", "observation.images.wrist")
    return make_dataset(tmp_path_factory.mktemp("cameras") / "data", cameras=cameras, size=(40, 40))
