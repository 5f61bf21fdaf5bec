"""Who started this process, and where it stands among the ranks. Read from the environment, without torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.errors import UserError

LAUNCHER_PID = "PACELINE_LAUNCHER_PID"
STORE_SOCKET = "PACELINE_STORE_SOCKET"

# salloc's shell, the batch script and Slurm's other pseudo-steps have ids at the top of the 32-bit range.
_FIRST_PSEUDO_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = "127.0.0.1"
    port: int = 0
    launcher_hosts_store: bool = False


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    accelerate = "accelerate" if "ACCELERATE_MIXED_PRECISION" in env else None
    if "RANK" in env and "WORLD_SIZE" in env:
        torchrun = "torchrun" if "TORCHELASTIC_RUN_ID" in env else None
        return _from_torch_variables(env, "--nproc" if LAUNCHER_PID in env else accelerate or torchrun)
    if accelerate is None and _in_srun(env):
        return _from_slurm(env)
    if max(int(env.get(name, "1")) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")) > 1:
        raise UserError("MPI launchers are not supported. Use torchrun, srun or --nproc.")
    return Placement(launcher=accelerate)


def lone_process_warning(env: Mapping[str, str] = os.environ) -> str | None:
    """For a process that runs alone: whether its launcher was asked for more."""
    if "ACCELERATE_MIXED_PRECISION" in env and "MASTER_ADDR" in env and "WORLD_SIZE" not in env:
        return (
            "accelerate was asked for several processes but started only one. Give it --multi_gpu or a "
            "config with distributed_type: MULTI_GPU, or use --nproc."
        )
    tasks = int(env.get("SLURM_NTASKS", "1"))
    if tasks > 1 and not _in_srun(env) and "WORLD_SIZE" not in env:
        return f"Slurm was asked for {tasks} tasks, but only one process runs. Put srun before the command."
    return None


def _in_srun(env: Mapping[str, str]) -> bool:
    return 0 <= int(env.get("SLURM_STEP_ID", "-1")) < _FIRST_PSEUDO_STEP


def _from_torch_variables(env: Mapping[str, str], launcher: str | None) -> Placement:
    size = int(env["WORLD_SIZE"])
    if size > 1 and not ("MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise UserError(
            f"WORLD_SIZE={size} is set without MASTER_ADDR and MASTER_PORT. Set them too, or unset it."
        )
    local_rank = int(env.get("LOCAL_RANK", "0"))
    return Placement(
        launcher=launcher,
        rank=int(env["RANK"]),
        size=size,
        local_rank=local_rank,
        local_size=int(env.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        address=env.get("MASTER_ADDR", ""),
        port=int(env.get("MASTER_PORT", "0")),
        launcher_hosts_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _from_slurm(env: Mapping[str, str]) -> Placement:
    tasks_per_node = [
        int(tasks)
        for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(nodes or 1))
    ]
    # In gpu[03-05,09],cpu1 the first host is gpu03.
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    # Jobs that share a node need ports of their own, below the kernel's ephemeral range.
    port = 20_000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 12_000
    return Placement(
        launcher="srun",
        rank=int(env["SLURM_PROCID"]),
        size=sum(tasks_per_node),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks_per_node[int(env["SLURM_NODEID"])],
        address=env.get("MASTER_ADDR", first_host if len(tasks_per_node) > 1 else "127.0.0.1"),
        port=int(env.get("MASTER_PORT", port)),
    )
