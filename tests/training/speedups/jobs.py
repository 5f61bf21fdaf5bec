"""Jobs that end badly. They import no torch, so that each starts at once."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path


def crash():
    print("last words", flush=True)
    ctypes.string_at(0)


def leave():
    os._exit(0)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(record, then_signal=None):
    """With a process of its own, as a compiler has, and with the interpreter's lock held."""
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(f"{record}.draft").write_text(f"{os.getpid()} {helper.pid}")
    Path(f"{record}.draft").rename(record)
    if then_signal:
        os.kill(os.getpid(), then_signal)  # as Slurm sends it to every process
        os.kill(os.getppid(), then_signal)
    ctypes.PyDLL(None).sleep(600)


def oom_score():
    return int(Path("/proc/self/oom_score_adj").read_text())
