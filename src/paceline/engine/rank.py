"""What each process of `--nproc` runs: the job that the supervisor put on its standard input."""

import pickle
import sys

from paceline.engine.interpreter import calm_garbage_collector
from paceline.engine.signals import die_with_launcher
from paceline.errors import PacelineError

if __name__ == "__main__":
    die_with_launcher()
    calm_garbage_collector()
    try:
        pickle.load(sys.stdin.buffer)()
    except KeyboardInterrupt:
        sys.exit(130)
    except PacelineError as error:
        if str(error):
            print(error, file=sys.stderr)
        sys.exit(error.exit_code)
