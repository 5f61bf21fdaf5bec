"""The network interface for gloo.

Left to itself, gloo listens on whatever the host's name resolves to, which is often a loopback address.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable, Mapping, Sequence

import torch.distributed as dist

from paceline.launch.placement import Placement

_LOOPBACK = ("lo", "lo0")


def gloo_interface(placement: Placement, store: dist.Store) -> str | None:
    """Loopback on one machine, and otherwise the one that leads to the other ranks. All ranks must ask."""
    own_end = _source_address(placement.address)
    store.set(f"address/{placement.rank}", own_end)
    if placement.size == placement.local_size:
        return next((name for _, name in socket.if_nameindex() if name in _LOOPBACK), None)
    if _is_local(own_end):
        # Rank 0's name may resolve to loopback on its own machine, but the others have found a way to it.
        ends = (store.get(f"address/{rank}").decode() for rank in range(placement.size))
        own_end = next((_source_address(end) for end in ends if not _is_local(end)), own_end)
    return choose(_interfaces(), own_end, os.environ.get("NCCL_SOCKET_IFNAME", ""))


def choose(interfaces: Mapping[str, Sequence[str]], own_end: str, nccl_setting: str) -> str | None:
    """The interface that has the address `own_end`, unless NCCL is kept to others."""
    routed = [name for name, addresses in interfaces.items() if own_end in addresses]
    allowed = matching(nccl_setting, interfaces) if nccl_setting else []
    outward = [name for name in allowed if name not in _LOOPBACK]
    return next(iter([name for name in routed if name in allowed] or outward or routed), None)


def matching(setting: str, names: Iterable[str]) -> list[str]:
    """NCCL's syntax: a list of prefixes, or after `=` of whole names. A `^` before it all excludes them."""
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    words = tuple(filter(None, listed.removeprefix("=").split(",")))
    exact = listed.startswith("=")
    return [name for name in names if excludes != (name in words if exact else name.startswith(words))]


def _interfaces() -> dict[str, list[str]]:
    """Those that are up and have an address which holds beyond their own link."""
    import psutil

    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in up and entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                found.setdefault(name, []).append(entry.address)
    return found


def _is_local(address: str) -> bool:
    return not address or ipaddress.ip_address(address).is_loopback


def _source_address(host: str) -> str:
    """The address that we would reach `host` from, or "". Connecting a datagram socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:
            continue
    return ""
