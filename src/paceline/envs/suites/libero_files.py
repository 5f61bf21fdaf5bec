"""LIBERO's tasks, start states and assets, and an import of it that asks nothing and leaves nothing behind."""

import functools
import importlib
import importlib.util
import logging
import os
import pickle
import re
import runpy
import sys
import tempfile
import types
import warnings
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import UserError

logger = logging.getLogger(__name__)

ASSETS = "PACELINE_LIBERO_ASSETS"
_ASSETS_ON_HUB = "lerobot/libero-assets"
_ASSET_FOLDERS = (
    "scenes",
    "textures",
    "articulated_objects",
    "stable_scanned_objects",
    "stable_hope_objects",
)


def package_folder() -> Path:
    found = importlib.util.find_spec("libero")
    folders = (Path(place, "libero") for place in (found and found.submodule_search_locations) or ())
    if not (folder := next((each for each in folders if (each / "bddl_files").is_dir()), None)):
        raise ModuleNotFoundError("No module named 'libero' with the benchmark's tasks")
    return folder


def mujoco_release() -> tuple[int, ...]:
    """Refuses those in which the objects settle elsewhere, which nothing else would show."""
    installed = version("mujoco")
    if (release := tuple(map(int, re.findall(r"\d+", installed)[:3]))) >= (3, 4):
        raise UserError(
            f"MuJoCo {installed} moves the objects of LIBERO's start states, so its scores would compare with "
            "nobody's. Install an earlier one: pip install 'mujoco<3.4'."
        )
    return release


def find_assets() -> Path:
    """The user's folder, or the one in the package, or else the Hub's."""
    if not (chosen := os.environ.get(ASSETS)):
        inside = package_folder() / "assets"
        chosen = str(inside) if inside.is_dir() else _download_assets()
    folder = Path(chosen).expanduser().absolute()
    if missing := [name for name in _ASSET_FOLDERS if not (folder / name).is_dir()]:
        raise UserError(
            f"{folder} lacks {missing[0]}/. Set {ASSETS} to a copy of the Hub's dataset {_ASSETS_ON_HUB}."
        )
    return folder


def _download_assets() -> str:
    from huggingface_hub import constants, snapshot_download

    logger.info(
        "LIBERO's assets (0.4 GB) come from the Hub's %s, and are kept in %s. %s names another folder.",
        _ASSETS_ON_HUB,
        constants.HF_HUB_CACHE,
        ASSETS,
    )
    try:
        return str(snapshot_download(_ASSETS_ON_HUB, repo_type="dataset"))
    except Exception as error:  # the client's errors share no base
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"LIBERO's assets can't be downloaded: {reason}\nSet {ASSETS} to a copy of {_ASSETS_ON_HUB}."
        ) from None


def task_names() -> dict[str, list[str]]:
    """By suite. The file is run by itself, since its package imports torch."""
    return runpy.run_path(str(package_folder() / "benchmark/libero_suite_task_map.py"))["libero_task_map"]


def instruction(task: str) -> str:
    return re.sub(r"^[A-Z_]+SCENE\d+_", "", task).replace("_", " ")


def problem_file(suite: str, task: str) -> Path:
    return package_folder() / "bddl_files" / suite / f"{task}.bddl"


def start_states(suite: str, task: str) -> np.ndarray:
    """(episodes, state). The package's own file, which torch.save made of a NumPy array."""
    with (
        zipfile.ZipFile(package_folder() / "init_files" / suite / f"{task}.pruned_init") as archive,
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return np.asarray(pickle.loads(archive.read(name)))


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="paceline-libero-")


@functools.cache
def import_libero() -> None:
    """Left alone, LIBERO asks a question and writes to ~/.libero, and robosuite logs to one file for all users."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    macros: Any = types.ModuleType("robosuite.macros_private")
    macros.FILE_LOGGING_LEVEL = None
    sys.modules.setdefault(macros.__name__, macros)
    Path(scratch := _scratch().name, "config.yaml").write_text("{}")
    # robosuite refuses an EGL device whose number isn't among CUDA's, though the two count differently.
    during = {"LIBERO_CONFIG_PATH": scratch, "MPLCONFIGDIR": scratch, "CUDA_VISIBLE_DEVICES": ""}
    before = {name: os.environ[name] for name in during if name in os.environ}
    os.environ.update(during)
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("libero.libero.envs")
    except ModuleNotFoundError:
        raise
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"LIBERO can't be imported with MUJOCO_GL={os.environ.get('MUJOCO_GL')}: {error}\n"
            "Install EGL (on Debian, libegl1 and libgl1), or set MUJOCO_GL."
        ) from error
    finally:
        for name in during:
            del os.environ[name]
        os.environ.update(before)
