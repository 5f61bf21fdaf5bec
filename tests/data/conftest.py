import logging
import shutil

import pytest

from tests.data.support import load, make_v2, make_v3


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    make_v3(folder / "v3")
    make_v3(folder / "png", storage="png")
    make_v2(folder / "v2")
    return folder


@pytest.fixture
def clean(originals):
    return load(originals / "v3")


@pytest.fixture
def v3(originals, tmp_path):
    return shutil.copytree(originals / "v3", tmp_path / "v3")


@pytest.fixture
def v2(originals, tmp_path):
    return shutil.copytree(originals / "v2", tmp_path / "v2")


@pytest.fixture
def png(originals, tmp_path):
    return shutil.copytree(originals / "png", tmp_path / "png")


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "paceline")
    return lambda text="": [message for message in caplog.messages if text in message]
