"""`--nproc`: start local ranks, pass signals on, and restart them after a failure.

torch's elastic agent would do, but that it imports torch once more, turns every exit code into 1 with a
traceback, and kills ranks that take over 30 s to save.
"""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import TypeVar

from paceline.errors import RankFailed, UserError
from paceline.launch.placement import LAUNCHER_PID, STORE_SOCKET, find_placement
from paceline.launch.processes import STOP_SIGNALS
from paceline.launch.signals import on_stop_signals

logger = logging.getLogger(__name__)
T = TypeVar("T")

# After one rank has failed, the others have this long to leave by themselves.
_GRACE_S = 5.0
_STOPPED = tuple(128 + number for number in STOP_SIGNALS)


def run_on_ranks(job: Callable[[], T], nproc: int, max_restarts: int = 0) -> T | None:
    """Run `job`, which must pickle, on `nproc` local ranks; or here, if a launcher has started the ranks."""
    placement = find_placement()
    if placement.size > 1 and (nproc not in (1, placement.local_size) or max_restarts):
        raise UserError(
            f"{placement.launcher or 'A launcher'} has already started {placement.size} ranks. "
            "Leave out --nproc and --max_restarts."
            if placement.rank == 0
            else ""
        )
    if not starts_ranks(nproc, max_restarts):
        return job()
    _Supervisor(_pickled(job), nproc).run(max_restarts)
    return None


def starts_ranks(nproc: int, max_restarts: int) -> bool:
    return (nproc > 1 or max_restarts > 0) and find_placement().size == 1


def _pickled(job: Callable[[], object]) -> bytes:
    """With the classes of `__main__`, so that no rank need run the caller's script again."""
    import cloudpickle

    try:
        return cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UserError(
            f"nproc must copy the policy, the data and the callbacks to each rank, and can't: {error}. "
            "Open files and connections on first use, or start the script with torchrun."
        ) from error


class _Supervisor:
    def __init__(self, job: bytes, nproc: int) -> None:
        self._job, self._nproc = job, nproc
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._stop_signal = 0

    def run(self, max_restarts: int) -> None:
        with on_stop_signals(self._pass_on):
            for attempt in range(max_restarts + 1):
                failure = self._attempt()
                if failure is None:
                    return
                if attempt == max_restarts or failure.exit_code in (UserError.exit_code, *_STOPPED):
                    raise failure
                cause = str(failure) or "A rank has failed."
                logger.warning("%s Restart %d of %d.", cause, attempt + 1, max_restarts)

    def _pass_on(self, number: int) -> None:
        self._stop_signal = number
        for rank in self._ranks:
            rank.send_signal(number)

    def _attempt(self) -> RankFailed | None:
        self._ranks = []
        try:
            # Bound here and inherited by rank 0, so that no other program can take the port in between.
            with socket.create_server(("127.0.0.1", 0)) as listener:
                for rank in range(self._nproc):
                    self._ranks.append(self._start(rank, listener))
            if self._stop_signal:
                self._pass_on(self._stop_signal)
            return self._explain(self._wait())
        finally:
            for process in self._ranks:
                process.kill()
                process.wait()

    def _start(self, rank: int, listener: socket.socket) -> subprocess.Popen[bytes]:
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": self._nproc,
            "LOCAL_WORLD_SIZE": self._nproc,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": listener.getsockname()[1],
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "PYTHONPATH": os.pathsep.join(sys.path),
            LAUNCHER_PID: os.getpid(),
            STORE_SOCKET: listener.fileno(),
        }
        with tempfile.TemporaryFile() as job:
            job.write(self._job)
            job.seek(0)
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline.launch.rank"],
                stdin=job,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                pass_fds=[listener.fileno()] if rank == 0 else [],
            )

    def _wait(self) -> list[int | None]:
        """Each rank's exit code, or None for one that outstayed another's failure."""
        deadline = float("inf")
        while None in (codes := [rank.poll() for rank in self._ranks]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            time.sleep(0.02)
        return codes

    def _explain(self, codes: list[int | None]) -> RankFailed | None:
        if not any(codes):
            return None
        if UserError.exit_code in codes:
            return RankFailed(UserError.exit_code)
        for rank, code in enumerate(codes):
            if code is not None and code < 0 and not self._stop_signal:
                hint = " If nobody sent it, the job ran out of memory." if code == -signal.SIGKILL else ""
                return RankFailed(1, f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
        return RankFailed(128 + self._stop_signal if self._stop_signal else max(filter(None, codes)))
