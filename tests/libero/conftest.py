import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def libero_for_lerobot(tmp_path_factory):
    """LeRobot's side finds LIBERO's files through its config.yaml, which Paceline does without."""
    import triton  # noqa: F401 (it crashes if it is imported after MuJoCo has rendered)

    from tests.libero.lerobot_side import prepare_lerobot

    os.environ.setdefault("MUJOCO_GL", "egl")
    prepare_lerobot(tmp_path_factory.mktemp("libero"))
