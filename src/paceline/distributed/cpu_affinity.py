"""How the ranks on one machine share its cores."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from paceline.launch.placement import Placement
from paceline.launch.resources import usable_cores


def share_cores(placement: Placement, device: torch.device, pin: bool) -> None:
    """Let local ranks take turns on the cores. With `pin`, bind this one to its cores."""
    cores = usable_cores()
    share = max(1, len(cores) // placement.local_size)
    if device.type == "cpu" and placement.size > 1 and hasattr(os, "SCHED_BATCH"):
        # With every core busy, gloo's poller preempts the thread whose lock it needs, and then spins on it.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if pin and hasattr(os, "sched_setaffinity"):
        first = placement.local_rank * share % len(cores)
        near = _cores_near(device).intersection(cores) if device.type == "cuda" else None
        os.sched_setaffinity(0, near or cores[first : first + share])


def _cores_near(device: torch.device) -> set[int]:
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    listing = Path("/sys/bus/pci/devices", address, "local_cpus")
    mask = int(listing.read_text().replace(",", ""), 16) if listing.exists() else 0
    return {core for core in range(mask.bit_length()) if mask >> core & 1}
