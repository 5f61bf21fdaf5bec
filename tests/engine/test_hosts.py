"""Two hosts, as two network namespaces that share no run folder. Needs root and iproute2."""

import os
import subprocess

import pytest

from tests.engine.support import FSDP, Command, assert_identical, flags, run_all, torchrun

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def hosts():
    names = [f"pace{os.getpid()}{side}" for side in "ab"]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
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
        return Command(arguments, launcher=launcher, env={"GLOO_SOCKET_IFNAME": "wire"})

    (tmp_path / "run").mkdir()
    for steps in (10, 20):
        with start(0, steps) as first, start(1, steps) as second:
            assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    assert "Resuming from step 10" in first.output
    assert "step 20/20" not in second.output
    run_all(2, [(flags(vectors, tmp_path / "reference", *common, "--steps=20"),)])
    assert_identical(tmp_path / "run", tmp_path / "reference")
