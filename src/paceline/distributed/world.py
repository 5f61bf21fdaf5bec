"""The ranks of a job, and the few things that they tell each other outside of gradients."""

import contextlib
import logging
import os
import socket
import textwrap
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.device.selection import take_device
from paceline.distributed.cpu_affinity import share_cores
from paceline.distributed.network_interface import gloo_interface
from paceline.distributed.rendezvous import rendezvous
from paceline.distributed.watchdog import Watchdog
from paceline.errors import Interrupted, PacelineError, RankFailed, UserError
from paceline.formatting import counted
from paceline.launch.accelerate import flag_is_on
from paceline.launch.placement import Placement, find_placement, lone_process_warning
from paceline.launch.resources import core_count, usable_cores
from paceline.launch.signals import StopRequest, die_with_launcher

logger = logging.getLogger(__name__)
T = TypeVar("T")

NEVER = timedelta(days=14)
"""The backends' own timeout: the watchdog keeps the real one."""


class World:
    """With one rank every method is a plain local call, so callers need no special case."""

    def __init__(self, placement: Placement, device: torch.device, watchdog: Watchdog | None = None) -> None:
        self.placement, self.device, self._watchdog = placement, device, watchdog
        self.rank, self.size = placement.rank, placement.size
        self.is_main = placement.rank == 0
        self.cores = core_count()
        """How many cores are this rank's to keep busy."""
        self._stop = StopRequest()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            self.mark("an exchange of results")
            dist.all_gather_object(values, value)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0, for however long it takes, and give all ranks the result."""
        box: list[Any] = [None]
        if self.is_main:
            with self.patient():
                box[0] = compute()
        if self.size > 1:
            self.mark("an exchange of results")
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def largest(self, *values: int) -> list[int]:
        """The maximum of each value over the ranks. It travels between hosts, so no device waits."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values)
        self.mark("the wait for the other ranks")
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def barrier(self) -> None:
        self.largest(0)

    def gradient_group(self) -> Any:
        """The process group for DDP; None is the default one."""
        if self.device.type == "cuda" or dist.get_debug_level() != dist.DebugLevel.DETAIL:
            return None
        # DDP's logger takes the checking wrapper of a gloo group for the group itself, and crashes.
        dist.set_debug_level(dist.DebugLevel.OFF)
        group = dist.new_group(timeout=NEVER)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        return group

    def mark(self, activity: str) -> None:
        """Note progress for the timeout. All ranks must pass the same marks."""
        if self._watchdog is not None:
            self._watchdog.advance(activity)

    def patient(self) -> contextlib.AbstractContextManager[None]:
        """Work that may take any time, such as a download: while this rank lives, the others wait."""
        return contextlib.nullcontext() if self._watchdog is None else self._watchdog.patient()

    def new_stop_request(self) -> StopRequest:
        """The signal handler that `stop_signal` reports on from now on."""
        self._stop = StopRequest()
        if self._watchdog is not None:
            self._watchdog.stop = self._stop
        return self._stop

    def stop_signal(self) -> int:
        """The number of a signal that has asked any rank to stop, or 0. The ranks don't learn of it at once."""
        return self._stop.signal_number or (self._watchdog.heard_stop() if self._watchdog else 0)


_joined: list[World] = []


@contextlib.contextmanager
def join_world(device: str | None = None, timeout_s: float = 600.0) -> Iterator[World]:
    """Join the ranks that the launcher started. Of the errors raised inside, one rank's keeps its message."""
    if _joined:
        yield _joined[0]
        return
    placement = find_placement()
    if placement.launcher in ("--nproc", "torchrun", "accelerate"):
        die_with_launcher()
    with (
        _alone(placement, device) if placement.size == 1 else _together(placement, device, timeout_s) as world
    ):
        _joined.append(world)
        try:
            yield world
        finally:
            _joined.clear()


def _take_device_and_cores(placement: Placement, requested: str | None) -> torch.device:
    requested = requested or ("cpu" if flag_is_on("ACCELERATE_USE_CPU") else None)
    device = take_device(requested, placement.local_rank, placement.local_size, placement.size)
    share_cores(placement, device, pin=flag_is_on("ACCELERATE_CPU_AFFINITY"))
    return device


@contextlib.contextmanager
def _alone(placement: Placement, requested: str | None) -> Iterator[World]:
    if warning := lone_process_warning():
        logger.warning(warning)
    world = World(placement, _take_device_and_cores(placement, requested))
    _split_cores(world)
    yield world


@contextlib.contextmanager
def _together(placement: Placement, requested: str | None, timeout_s: float) -> Iterator[World]:
    store, watchdog_store = rendezvous(placement, timeout_s)
    watchdog = Watchdog(watchdog_store, placement.rank, placement.size, timeout_s)
    interrupted = None
    try:
        with watchdog.patient():
            world = World(placement, _take_device_and_cores(placement, requested), watchdog)
        _start_backend(world, store)
        _split_cores(world)
        try:
            yield world
        except Interrupted as error:
            # All ranks have agreed to stop, so they can part in good order.
            interrupted = error
        world.barrier()
        dist.destroy_process_group()
    except BaseException as error:
        _report_once(error, watchdog)
        raise
    finally:
        watchdog.close()
    if interrupted is not None:
        raise interrupted if world.is_main else RankFailed(interrupted.exit_code)


def _start_backend(world: World, store: dist.Store) -> None:
    on_gpu = world.device.type == "cuda"
    if flag_is_on("ACCELERATE_DEBUG_MODE"):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    world.mark("connecting; check GLOO_SOCKET_IFNAME")
    try:
        if interface := gloo_interface(world.placement, store):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=NEVER)
    except RuntimeError as error:
        raise UserError(
            f"Rank {world.rank} can't connect to the others: {textwrap.shorten(str(error), 300)}\n"
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
        ) from error
    if on_gpu:
        gpus = len(set(world.gather(str(torch.cuda.get_device_properties(world.device).uuid))))
        if gpus < world.size:
            raise UserError(
                f"{world.size} ranks would share {counted(gpus, 'GPU')}. Start one rank for each GPU."
            )
    # NCCL connects on first use, which is where a wrong network shows. Here the timeout can say so.
    world.mark("the first collective" + "; try NCCL_DEBUG=INFO" * on_gpu)
    probe = torch.ones(1, device=world.device)
    dist.all_reduce(probe)
    probe.item()


def _split_cores(world: World) -> None:
    """Among the ranks that may use them. srun and --enable_cpu_affinity have already given each its own."""
    host, own = socket.gethostname(), set(usable_cores())
    sharing = sum(other == host and bool(own & cores) for other, cores in world.gather((host, own)))
    local_size = world.placement.local_size
    world.cores = core_count(min(sharing, local_size), among=local_size)
    # torch's own choice heeds neither the other ranks nor a container's CPU quota.
    if "OMP_NUM_THREADS" not in os.environ and (local_size > 1 or world.cores < torch.get_num_threads()):
        torch.set_num_threads(world.cores)


def _report_once(error: BaseException, watchdog: Watchdog) -> None:
    """Return on the rank that is to raise `error`; raise a silent one on the others."""
    logger.debug("This rank failed:", exc_info=error)
    exit_code = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "exit_code", 1)
    reported = watchdog.claim_failure(exit_code)
    # The reporter stays until all have heard of the failure. The others stay longer, since a launcher
    # kills every rank as soon as one has left.
    time.sleep(2 * watchdog.interval_s + (0 if reported is None else 1))
    if reported is not None:
        raise RankFailed(reported) from error
    if isinstance(error, dist.DistNetworkError) or (type(error) is RuntimeError and "/gloo/" in str(error)):
        raise PacelineError(
            "Another rank has died, or its connection has. Repeat the command to resume."
        ) from error
