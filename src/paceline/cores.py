"""The cores that this process may use, which under Slurm or taskset are fewer than the machine's."""

import os


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
