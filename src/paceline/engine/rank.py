"""What each process of `--nproc` runs: the job that the supervisor put on its standard input."""

import pickle
import sys

from paceline.engine.interpreter import calm_garbage_collector
from paceline.engine.signals import die_with_launcher
from paceline.processes import errors_as_exits

if __name__ == "__main__":
    die_with_launcher()
    calm_garbage_collector()
    with errors_as_exits():
        pickle.load(sys.stdin.buffer)()
