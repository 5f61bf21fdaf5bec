"""A job's limits, read from cgroup trees laid out as Slurm, Docker and Kubernetes lay them out."""

import os

import pytest
import torch

from paceline.distributed.world import join_world
from paceline.launch import resources as cores

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
UNLIMITED_V1 = 9223372036854771712
V2 = "/ {}/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def v1(controllers, top="/"):
    return f"{top} {{}}/{controllers} rw - cgroup cgroup rw,{controllers}"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Puts this process in a made-up tree, on a machine of 64 cores."""
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(cores, "usable_cores", lambda: list(range(64)))

    def write(memberships, mounts, files):
        mounts = ["/ / rw - ext4 /dev/vda rw", "/ /mnt/my\\040disk rw - tmpfs  rw", *mounts]
        mountinfo = "\n".join(f"30 20 0:26 {mount.format(tmp_path)}" for mount in mounts)
        for name, content in (files | {"cgroup": "\n".join(memberships), "mountinfo": mountinfo}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


TREES = {
    "Slurm, v2": (
        ["0::/slurmstepd.scope/job_7/step_0/task_0"],
        [V2],
        {
            "unified/slurmstepd.scope/memory.max": 9000,
            "unified/slurmstepd.scope/job_7/memory.max": 4000,
            "unified/slurmstepd.scope/job_7/step_0/task_0/memory.max": "max",
            "unified/slurmstepd.scope/job_7/step_0/task_0/cpu.max": "max 100000",
            "unified/slurmstepd.scope/job_8/memory.max": 1000,
        },
        (4000, 64),
    ),
    "Slurm, v1 beside an empty v2": (
        ["5:cpu,cpuacct:/other", "4:memory:/slurm/job_7/step_0", "0::/other"],
        [v1("memory"), v1("cpu,cpuacct"), V2],
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/other/memory.limit_in_bytes": 1000,
            "memory/slurm/job_7/memory.limit_in_bytes": 4000,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
            "cpu,cpuacct/other/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/other/cpu.cfs_period_us": 100000,
        },
        (4000, 64),
    ),
    "Docker, v1": (
        ["5:cpu,cpuacct:/docker/ab", "4:memory:/docker/ab/inner"],
        [v1("memory", "/docker/ab"), v1("cpu,cpuacct", "/docker/ab")],
        {
            "memory/memory.limit_in_bytes": 4000,
            "memory/inner/memory.limit_in_bytes": 3000,
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        (3000, 3),
    ),
    "Kubernetes, v2": (
        ["0::/"],
        [V2],
        {"unified/memory.max": 4000, "unified/memory.high": 3500, "unified/cpu.max": "50000 100000"},
        (3500, 1),
    ),
    "limits above the machine's": (
        ["0::/"],
        [V2],
        {"unified/memory.max": 2 * MACHINE, "unified/cpu.max": "9900000 100000"},
        (MACHINE, 64),
    ),
}


@pytest.mark.parametrize(("memberships", "mounts", "files", "expected"), TREES.values(), ids=TREES)
def test_the_tightest_limit_of_any_level_counts(enter, memberships, mounts, files, expected):
    enter(memberships, mounts, files)
    assert (cores.usable_memory(), cores.core_count()) == expected


@pytest.mark.usefixtures("enter")
def test_without_cgroups_the_machine_counts():
    assert (cores.usable_memory(), cores.core_count()) == (MACHINE, 64)


def test_threads_keep_within_the_quota_that_the_ranks_share(enter, monkeypatch, request):
    enter(["0::/"], [V2], {"unified/cpu.max": "600000 100000"})
    assert (cores.core_count(2, among=2), cores.core_count(32, among=2)) == (3, 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(64)
    with join_world("cpu") as world:
        assert torch.get_num_threads() == world.cores == 6
