"""The ranks find each other through a key-value store."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from paceline.errors import PacelineError
from paceline.launch.placement import STORE_SOCKET, Placement

# Ranks import torch from cold network disks at very different speeds.
_SHORTEST_WAIT_S = 120.0


def rendezvous(placement: Placement, timeout_s: float) -> tuple[dist.Store, dist.Store]:
    """Two connections to a part of the store that is this attempt's alone: for torch, and for the watchdog."""
    wait_s = max(timeout_s, _SHORTEST_WAIT_S)
    serves = placement.rank == 0 and not placement.launcher_hosts_store
    try:
        store = _connect(placement, wait_s, serves)
        attempt = (
            _welcome_all(store, placement.size, wait_s) if placement.rank == 0 else _ask(store, placement)
        )
        second = _connect(placement, wait_s, serves=False)
    except dist.DistError as error:
        raise PacelineError(
            f"Rank {placement.rank} could not meet the others at {placement.address}:{placement.port}: "
            f"{str(error).splitlines()[0]}\nCheck that rank 0 runs, and that MASTER_ADDR and MASTER_PORT lead to it."
        ) from error
    return dist.PrefixStore(attempt, store), dist.PrefixStore(f"{attempt}/watchdog", second)


def _connect(placement: Placement, wait_s: float, serves: bool) -> dist.Store:
    inherited = os.environ.pop(STORE_SOCKET, None) if serves else None
    return dist.TCPStore(
        placement.address,
        placement.port,
        is_master=serves,
        timeout=timedelta(seconds=wait_s),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=None if inherited is None else int(inherited),
    )


# torchrun's store outlives a restart, with the addresses of dead ranks in it, and its restart count differs
# between hosts. So rank 0 names each attempt, and tells it to each rank under a key that the rank made up.


def _ask(store: dist.Store, placement: Placement) -> str:
    mailbox = uuid.uuid4().hex
    store.set(f"paceline/mailbox/{placement.rank}", mailbox)
    attempt = store.get(f"paceline/reply/{mailbox}").decode()
    store.set(f"{attempt}/arrived/{placement.rank}", "")
    return attempt


def _welcome_all(store: dist.Store, size: int, wait_s: float) -> str:
    attempt = f"paceline/{uuid.uuid4().hex}"
    deadline = time.monotonic() + wait_s
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{attempt}/arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise PacelineError(
                f"Rank {', '.join(map(str, absent))} did not start within {wait_s:.0f} s. Look at the "
                "launcher's output on that machine, or raise --parallelism.timeout_s."
            )
        for rank in absent:
            if store.check([key := f"paceline/mailbox/{rank}"]):
                store.set(f"paceline/reply/{store.get(key).decode()}", attempt)
        time.sleep(0.01)
    return attempt
