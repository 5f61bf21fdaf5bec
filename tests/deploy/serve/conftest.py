import pytest

from tests.deploy.serve.support import write_certificates
from tests.policies.vla.tiny import write_vlm


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """No token of the developer's, and no proxy between the clients and loopback."""
    monkeypatch.delenv("PACELINE_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    """A busy machine mustn't end an episode."""
    monkeypatch.setattr("paceline.deploy.serve.websocket_server._PAUSE_S", 1e6)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vla") / "vlm")
