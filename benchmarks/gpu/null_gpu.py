"""The null GPU: a mock of CUDA on which torch's real host code runs. It shows no values and no GPU times.

    python -m benchmarks.gpu.null_gpu -m paceline train …     # Python's arguments

It is no part of this repository. PACELINE_NULL_GPU names its folder. Where it can't run, Python runs without it.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import shutil
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(os.environ.get("PACELINE_NULL_GPU") or Path(__file__).resolve().parents[3] / "shared/null_gpu")

_LAUNCHES = ("kernels", "blas", "dnn", "copies", "collectives")
_OTHERS = ("replays", "recorded", "syncs", "event_waits", "mallocs", "uploaded", "illegal")


def obstacle() -> str | None:
    """Why the mock can't run here."""
    needs = {
        f"its folder, {FOLDER}": (FOLDER / "run").exists(),
        "Linux": sys.platform == "linux",
        "a C compiler": shutil.which(os.environ.get("CC", "cc")),
        f"a CUDA 13 build of torch {importlib.metadata.version('torch')}": Path(
            sysconfig.get_path("purelib"), "nvidia/cu13/include/driver_types.h"
        ).exists(),
    }
    return next((f"The null GPU needs {need}" for need, met in needs.items() if not met), None)


def is_loaded() -> bool:
    return hasattr(ctypes.CDLL(None), "null_gpu_counts")


def counts() -> Counter[str]:
    """All that this process has asked of the mock so far. `recorded` are the launches that went into graphs."""
    names = _LAUNCHES + _OTHERS
    values = (ctypes.c_long * len(names)).in_dll(ctypes.CDLL(None), "null_gpu_counts")
    found = Counter(dict(zip(names, values, strict=True)))
    found["launches"] = sum(found[name] for name in _LAUNCHES)
    return found


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields what is asked inside, once that has ended."""
    before, asked = counts(), Counter[str]()
    try:
        yield asked
    finally:
        asked.update(counts() - before)


def main() -> None:
    command = [sys.executable, *sys.argv[1:]]
    if reason := obstacle():
        print(f"{reason}, so this runs without it.", file=sys.stderr, flush=True)
    else:
        command.insert(0, str(FOLDER / "run"))
    os.execve(command[0], command, os.environ | {"PYTHON": sys.executable})


if __name__ == "__main__":
    main()
