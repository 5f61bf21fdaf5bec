"""Numbered slots, each with a simulator, in this process or spread over others."""

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline.config.evaluation import EnvConfig
from paceline.envs.player import Player
from paceline.envs.registry import prepare_simulator
from paceline.errors import PacelineError
from paceline.launch.processes import STOP_SIGNALS

_CLOSING_S = 2.0
_POLL_S = 0.2
_PATIENCE_S = 600.0  # for each call; filming a chunk of ALOHA in software takes under a minute

Check = Callable[[], None]
"""Called often during long work, which it ends by raising. A pool can then only be closed."""


class Call(NamedTuple):
    """A method of the player in a slot. A slot's first call opens its simulator."""

    slot: int
    method: str
    arguments: tuple[Any, ...] = ()


class LocalPool:
    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._players: dict[int, Player] = {}
        may_render = not prepare_simulator(config).in_process
        if may_render and "torch" in sys.modules and importlib.util.find_spec("triton"):
            # torch imports it on demand, which crashes once MuJoCo has rendered in the same process.
            importlib.import_module("triton")

    def run(self, calls: list[Call], check: Check = lambda: None) -> list[Any]:
        results = []
        for slot, method, arguments in calls:
            check()
            if slot not in self._players:
                self._players[slot] = Player(self._config)
            results.append(getattr(self._players[slot], method)(*arguments))
        return results

    def close(self) -> None:
        while self._players:
            self._players.popitem()[1].close()


class ProcessPool:
    def __init__(self, config: EnvConfig, processes: int) -> None:
        self._config = config
        self._workers: list[_Worker] = []
        prepare_simulator(config)
        self.grow(processes)

    def grow(self, processes: int) -> None:
        """Only while no process holds a second slot, since that would move."""
        self._workers += [_Worker(self._config) for _ in range(processes - len(self._workers))]

    def run(self, calls: list[Call], check: Check = lambda: None) -> list[Any]:
        """The calls' results, in order. All the processes work at once."""
        shares: dict[_Worker, list[Call]] = {}
        for call in calls:
            shares.setdefault(self._worker(call), []).append(call)
        for worker, share in shares.items():
            worker.send(share)
        answers = {worker: iter(worker.receive(len(share), check)) for worker, share in shares.items()}
        return [next(answers[self._worker(call)]) for call in calls]

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(PacelineError):
                worker.send(None)
        deadline = time.monotonic() + _CLOSING_S
        while self._workers:
            self._workers.pop().end(deadline)

    def _worker(self, call: Call) -> "_Worker":
        return self._workers[call.slot % len(self._workers)]


class _Worker:
    """Not a multiprocessing.Process, which would import the parent's main module, and torch with it."""

    def __init__(self, config: EnvConfig) -> None:
        self._name = config.task or config.type
        self._connection, theirs = multiprocessing.Pipe()
        # The child inherits the mask, which covers it until it has set these signals aside itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline.envs.worker", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.send(config)

    def send(self, message: object) -> None:
        with self._reporting_death():
            # A failed `send` leaves a BytesIO's buffer in the traceback, whose collection crashes Python 3.12.1.
            self._connection.send_bytes(pickle.dumps(message))

    def receive(self, calls: int, check: Check) -> list[Any]:
        # Polls are counted, not seconds, since the whole job may have been suspended in between.
        for _ in range(round(calls * _PATIENCE_S / _POLL_S)):
            check()
            if self._connection.poll(_POLL_S):
                break
        else:
            raise PacelineError(
                f"The simulator {self._name} has hung: no answer in {calls * _PATIENCE_S:g} s. "
                "To debug it in the main process, use --eval.use_async_envs=false."
            )
        with self._reporting_death():
            answer = self._connection.recv()
        if isinstance(answer, PacelineError):
            raise answer
        return answer

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.wait()
        self._connection.close()

    @contextlib.contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            code = self._process.wait()
            cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            raise PacelineError(
                f"The process of the simulator {self._name} ended with {cause}. "
                "If memory ran out, lower --eval.batch_size."
            ) from error
