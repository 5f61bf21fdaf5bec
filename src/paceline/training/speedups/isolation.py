"""Runs a job where nothing that it does can harm the caller: in a new process on each rank, with a deadline.

The new processes are ranks of a world of their own, on the same devices. They meet through the caller's store.
"""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, Literal, TypeVar

from paceline.errors import Interrupted, PacelineError, RankFailed, UserError
from paceline.launch.placement import LAUNCHER_PID, STORE_SOCKET
from paceline.launch.processes import calm_garbage_collector, ignore_stop_signals
from paceline.launch.resources import usable_memory
from paceline.launch.signals import StopRequest, on_stop_signals

if TYPE_CHECKING:
    from paceline.distributed.world import World

T = TypeVar("T")
Status = Literal["ok", "out of memory", "crashed", "disagrees", "refused", "failed", "timed out"]
_CAUSES_FIRST = ("out of memory", "crashed", "disagrees", "refused", "failed", "timed out")
"""One rank's failure makes the others fail too, in one of the later ways."""

_POLL_S = 0.05
# Ends its process group when its input closes, as it does however the caller dies. No thread of the job could
# promise that: a hung kernel may hold the interpreter's lock, and the compiler has processes of its own.
_GUARD = "trap '' TERM INT HUP USR1; read _; kill -KILL 0"


class Disagreement(Exception):
    """A job has found wrong numbers."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    status: Status
    """The same on all ranks, as are `detail` and `seconds`."""
    detail: str = ""
    seconds: float = 0.0
    value: T | None = None
    """What this rank's job returned."""


def run_isolated(world: "World", job: Callable[[], T], limit_s: float) -> Outcome[T]:
    """All ranks call it. A request to stop any of them ends the job at once, and raises `Interrupted` on all."""
    stop, started = StopRequest(), time.monotonic()
    with on_stop_signals(stop), world.patient():
        with _started(world, job) as poll:
            own, waited_s, last_seen = None, 0.0, time.monotonic()
            while True:
                own = own or poll()
                stops, runs, failed, late = world.largest(
                    stop.signal_number, own is None, bool(own and own.status != "ok"), waited_s > limit_s
                )
                if stops or failed or late or not runs:
                    break
                time.sleep(_POLL_S)
                # A job that was suspended for an hour isn't late.
                waited_s, last_seen = waited_s + min(time.monotonic() - last_seen, 5), time.monotonic()
        # Also a signal that came while the job's processes were being ended.
        (number,) = world.largest(stop.signal_number)
        if number:
            raise Interrupted(f"Stopped by {signal.Signals(number).name} during a trial.", number)
        status, detail = (own.status, own.detail) if own else ("timed out", f"after {limit_s:.0f} s")
        ranks = world.gather((status, detail, time.monotonic() - started))
    seconds = max(each[2] for each in ranks)
    if faults := [each for each in ranks if each[0] != "ok"]:
        status, detail, _ = min(faults, key=lambda each: _CAUSES_FIRST.index(each[0]))
        return Outcome(status, detail, seconds)
    return Outcome("ok", "", seconds, own.value if own else None)


@contextlib.contextmanager
def _started(world: "World", job: Callable[[], Any]) -> Iterator[Callable[[], Outcome[Any] | None]]:
    """Yields the function that gives the outcome, once there is one. The files have no names to leave behind."""
    import cloudpickle

    with contextlib.ExitStack() as stack:
        try:
            task, result, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            cloudpickle.dump(job, _Limited(task, usable_memory() // (4 * world.placement.local_size)))
            task.seek(0)
            guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            stack.enter_context(guard)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as it; it.main({result.fileno()})"],
                stdin=task,
                stdout=log,
                stderr=log,
                env=_environment(world),
                pass_fds=[result.fileno()],
                process_group=guard.pid,
            )
        except Exception as error:  # pickling runs the user's code
            failure: Outcome[Any] = Outcome("failed", f"it can't be copied to a process: {_short(error)}")
            yield lambda: failure
            return
        try:
            yield lambda: None if process.poll() is None else _read(process.returncode, result, log)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the job has ended its group
                os.killpg(guard.pid, signal.SIGKILL)
            # Only then is its GPU's memory free. A process that is stuck in the driver may never go.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)


class _Limited:
    """The caller and its copy must both fit in the host's memory."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self._file, self._limit = file, limit

    def write(self, content: Any) -> int:
        if self._file.tell() + memoryview(content).nbytes > self._limit:
            raise ValueError(f"the policy and the data take over {self._limit / 1e9:.3g} GB")
        return self._file.write(content)


def _environment(world: "World") -> dict[str, str]:
    placement = world.placement
    variables = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "MASTER_ADDR": placement.address,
        "MASTER_PORT": placement.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "PYTHONPATH": os.pathsep.join(sys.path),
        LAUNCHER_PID: os.getpid(),
    }
    inherited = {name: value for name, value in os.environ.items() if name != STORE_SOCKET}
    return inherited | {name: str(value) for name, value in variables.items()}


def _read(code: int, result: IO[bytes], log: IO[bytes]) -> Outcome[Any]:
    if code == 0 and os.fstat(result.fileno()).st_size:
        result.seek(0)
        return pickle.load(result)
    if code == -signal.SIGKILL:
        return Outcome("out of memory", "the system killed it")
    log.seek(max(0, os.fstat(log.fileno()).st_size - 2000))
    said = log.read().decode(errors="replace").strip().splitlines()[-1:]
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return Outcome("crashed", textwrap.shorten(": ".join([str(how), *said]), 300))


def _short(error: BaseException) -> str:
    if isinstance(error, PacelineError | Disagreement):
        return str(error)
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300, placeholder=" …")


def _failure(error: Exception) -> Outcome[Any]:
    from paceline.training.measure.memory import is_out_of_memory

    if is_out_of_memory(error) or (error.__cause__ and is_out_of_memory(error.__cause__)):
        return Outcome("out of memory")
    if isinstance(error, RankFailed):
        return Outcome("failed", str(error) or "one of its ranks failed")
    kinds: dict[type, Status] = {Disagreement: "disagrees", UserError: "refused"}
    return Outcome(next((kinds[kind] for kind in kinds if isinstance(error, kind)), "failed"), _short(error))


def main(result: int) -> None:
    """What the new process runs. The caller alone decides when it stops."""
    ignore_stop_signals()
    calm_garbage_collector()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if the host's memory runs out, Linux is to kill this and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        outcome = Outcome("ok", value=pickle.load(sys.stdin.buffer)())
    except Exception as error:
        traceback.print_exc()
        outcome = _failure(error)
    with os.fdopen(result, "wb") as file:
        pickle.dump(outcome, file)
    os._exit(0)  # a broken CUDA context or a loader's thread could keep it from ending
