"""Two hosts, as two network namespaces that share no run folder. Needs root and iproute2."""

import os
import subprocess
import sys

import pytest

from tests.training.support import FSDP, Command, assert_identical, flags, run_all, torchrun

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def hosts():
    names = [f"pace{os.getpid()}{side}" for side in "ab"]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
            # Listed before the real one, and leading nowhere.
            ip(f"-n {name} link add wire0 type veth peer name docker0")
            for number, decoy in enumerate(["wire0", "docker0"]):
                ip(f"-n {name} address add 10.78.{number}.1/24 dev {decoy}")
                ip(f"-n {name} link set {decoy} up")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.parametrize("layout", [[], [FSDP]], ids=["ddp", "fsdp"])
def test_two_hosts_equal_two_local_ranks_across_a_resume(hosts, vectors, tmp_path, layout):
    common = ["--batch_size=4", "--policy.dropout=0.1", *layout]

    def start(node, steps):
        meeting = ("--nnodes=2", f"--node-rank={node}", "--master-addr=10.77.0.1", "--master-port=29500")
        # Host 1 sees an empty folder where host 0 has the run.
        hide = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path / "run")
        launcher = ("ip", "netns", "exec", hosts[node], *(hide if node else ()), *torchrun(*meeting))
        arguments = flags(vectors, tmp_path / "run", *common, f"--steps={steps}")
        return Command(arguments, launcher=launcher)

    (tmp_path / "run").mkdir()
    for steps in (10, 20):
        with start(0, steps) as first, start(1, steps) as second:
            assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    assert "Resuming from step 10" in first.output
    assert "step 20/20" not in second.output
    run_all(2, [(flags(vectors, tmp_path / "reference", *common, "--steps=20"),)])
    assert_identical(tmp_path / "run", tmp_path / "reference")


@pytest.mark.parametrize("setting", ["", "^docker,lo", "=wire"])
def test_gloo_finds_the_network_though_rank_0_knows_itself_as_loopback(hosts, setting):
    program = "from paceline.distributed.world import join_world\n"
    program += "with join_world('cpu', 60) as w: print(w.gather(w.rank))"
    shared = {"WORLD_SIZE": "2", "MASTER_PORT": "29501", "NCCL_SOCKET_IFNAME": setting}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", hosts[rank], sys.executable, "-c", program],
            env=os.environ | shared | {"RANK": str(rank), "MASTER_ADDR": address},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, address in enumerate(["127.0.1.1", "10.77.0.1"])
    ]
    assert [rank.communicate()[0] for rank in ranks] == ["[0, 1]\n"] * 2
