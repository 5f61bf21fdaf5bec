"""How a process of ours starts, and how it ends: on an error, on a signal, or with its parent."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from paceline.errors import PacelineError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
"""A terminal sends these to every process, and Slurm may. A rank's helpers ignore them, so that it can still save."""


def calm_garbage_collector() -> None:
    """Importing torch makes millions of lasting objects, which the collector would walk again and again.

    For a process that is ours alone: the Python API leaves its caller's interpreter as it is.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def errors_as_exits() -> Iterator[None]:
    """Our own errors and Ctrl-C end the process with a message and an exit code, and no traceback."""
    try:
        yield
    except PacelineError as error:
        if str(error):
            print(error, file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def die_with(parent: int, gently: bool = False) -> None:
    """End this process when `parent` has gone, however it went: at once, or by SIGTERM."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        if not gently:
            os._exit(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True, name="parent-watch").start()
