"""Holds players and runs calls on them. As a program, it does so for its parent, and never imports torch."""

import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from paceline.config.evaluation import EnvConfig
from paceline.envs.player import Player
from paceline.errors import PacelineError
from paceline.launch.processes import die_with, ignore_stop_signals


class Call(NamedTuple):
    """A method of the player in a slot. A slot's first call opens its simulator."""

    slot: int
    method: str
    arguments: tuple[Any, ...] = ()


class Players:
    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._players: dict[int, Player] = {}

    def run(self, calls: list[Call]) -> list[Any]:
        for slot in {call.slot for call in calls} - self._players.keys():
            self._players[slot] = Player(self._config)
        return [getattr(self._players[call.slot], call.method)(*call.arguments) for call in calls]

    def close(self) -> None:
        while self._players:
            self._players.popitem()[1].close()


def serve(connection: Connection) -> None:
    """Answer each list of calls with the list of their results, or with an error, until None comes."""
    players = Players(connection.recv())
    while (calls := connection.recv()) is not None:
        answer: list[Any] | PacelineError
        try:
            answer = players.run(calls)
        except PacelineError as error:
            answer = error
        except Exception:
            answer = PacelineError(f"The simulator failed.\n{traceback.format_exc().rstrip()}")
        connection.send(answer)
    players.close()


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    ignore_stop_signals()
    die_with(parent)
    try:
        serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        os._exit(1)


if __name__ == "__main__":
    main()
