"""The program of a `ProcessPool`'s worker. It never imports torch."""

import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from paceline.envs.pool import LocalPool
from paceline.errors import PacelineError
from paceline.launch.processes import die_with, ignore_stop_signals


def serve(connection: Connection) -> None:
    """Answer each list of calls with the list of their results, or with an error, until None comes."""
    pool = LocalPool(connection.recv())
    while (calls := connection.recv()) is not None:
        answer: list[Any] | PacelineError
        try:
            answer = pool.run(calls)
        except PacelineError as error:
            answer = error
        except Exception:
            answer = PacelineError(f"The simulator failed.\n{traceback.format_exc().rstrip()}")
        connection.send(answer)
    pool.close()


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    ignore_stop_signals()
    die_with(parent)
    try:
        serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        os._exit(1)
