"""What each process of `--nproc` runs: the job that the supervisor put on its standard input."""

import pickle
import sys

from paceline.launch.processes import calm_garbage_collector, errors_as_exits
from paceline.launch.signals import die_with_launcher

if __name__ == "__main__":
    die_with_launcher()
    calm_garbage_collector()
    with errors_as_exits():
        pickle.load(sys.stdin.buffer)()
