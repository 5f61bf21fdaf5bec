"""What `train` and `evaluate` both do before any rank starts."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.config.evaluation import EvalRunConfig
from paceline.config.train import TrainConfig
from paceline.launch.placement import find_placement


def quiet_torch() -> None:
    """Without this, torch's C++ warnings come from every rank, past the console."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


@contextlib.contextmanager
def output_folder(config: TrainConfig | EvalRunConfig, command: str) -> Iterator[Path]:
    """The folder that was asked for, or a new one that no other command gets.

    The new one is made at once, since only that reserves its name, and goes again if it stays empty.
    """
    if config.output_dir:
        yield Path(config.output_dir).expanduser()
        return
    unused = (path for path in _default_folders(config, command) if not os.path.lexists(path))
    folder, made = _reserve(unused) if find_placement().rank == 0 else (next(unused), [])
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()


def _default_folders(config: TrainConfig | EvalRunConfig, command: str) -> Iterator[Path]:
    """LeRobot's name for this second, then for each later one: all keep its form, and sort by start."""
    policy = config.policy.type.rpartition(":")[2]
    name = config.job_name or (f"{config.env.type}_{policy}" if config.env else policy)
    for second in itertools.count(int(time.time())):
        stamp = time.strftime("%Y-%m-%d/%H-%M-%S_", time.localtime(second))
        yield Path("outputs", command, stamp + name.replace("/", "_"))


def _reserve(folders: Iterator[Path]) -> tuple[Path, list[Path]]:
    """The first folder that this process makes, and all that it made for it, from the inside out."""
    while True:
        folder = next(folders)
        missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if isinstance(error, FileExistsError) and error.filename == str(folder):
                continue
            # The first write fails too, and reports it once the ranks can hear of it.
        return folder, missing
