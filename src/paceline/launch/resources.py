"""The cores and memory that this process may use, which in a job or a container are less than the machine's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_count(bound_with: int = 1, among: int = 1) -> int:
    """How many cores to keep busy, if `bound_with` processes share our cores and `among` our CPU quota."""
    counts = [len(usable_cores()) // bound_with]
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period) // among)
    return max(1, min(counts))


def usable_memory() -> int:
    """In bytes, for all the processes of this job on this machine together."""
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [limit for group in _cgroups("memory") for limit in _numbers(group, *files)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in v1 and v2. Slurm limits the job, levels above its tasks."""
    memberships = [line.split(":", 2) for line in _read(_PROCESS / "cgroup").splitlines()]
    for mount in _read(_PROCESS / "mountinfo").splitlines():
        _, _, _, top, folder, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            wanted = controller if kind == "cgroup" else ""
            for _, controllers, path in memberships:
                # A container sees only the part of the tree below `top`.
                if wanted in controllers.split(",") and Path(path).is_relative_to(top):
                    inner = Path(path).relative_to(top)
                    yield from (folder / level for level in (inner, *inner.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Without "max" and -1, which stand for no limit."""
    return [int(word) for name in files for word in _read(group / name).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
