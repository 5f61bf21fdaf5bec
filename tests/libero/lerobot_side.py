"""Lets LeRobot's LIBERO run on the assets that Paceline finds, with nothing written to the home folder."""

import os
from pathlib import Path

from paceline.envs.suites.libero_files import find_assets


def prepare_lerobot(folder: str | Path) -> None:
    os.environ["LIBERO_CONFIG_PATH"] = str(folder)
    import libero.libero

    libero.libero._assets_path_cache = str(find_assets())
