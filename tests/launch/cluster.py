"""A real Slurm of one node, with its own key, ports and folders, that listens on loopback alone."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# A requeued job waits for cred_expire, which is 120 s by default.
CONFIG = """
ClusterName=paceline
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.sock,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
PluginDir={home}:{plugins}
ProctrackType=proctrack/{tracking}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=grace Nodes=ALL GraceTime=300 State=UP
PartitionName=brief Nodes=ALL GraceTime=3 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF State=UP
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)
    return result


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def job_field(job, name):
    return re.search(rf"\b{name}=(\S*)", run("scontrol", "show", "job", job))[1]


def wait_for_end(job):
    """The job's final state, after as many requeues as it asks for."""
    return wait_until(lambda: (state := job_field(job, "JobState")) in ENDED and state)


def warn_of_time_limit(job):
    """What `#SBATCH --signal=B:USR1` sends."""
    run("scancel", "--batch", "--signal=USR1", job)


def preempt():
    """Submits a job that needs the whole node at once."""
    run("sbatch", "--partition=urgent", "--ntasks=16", "--output=/dev/null", "--wrap=true")


@contextlib.contextmanager
def running_cluster(monkeypatch):
    """PACELINE_TEST_PROCTRACK=linuxproc signals all of a task's descendants too, as some clusters do."""
    assert socket.gethostbyname(socket.gethostname()).startswith("127."), "Slurm would listen beyond loopback"
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as daemons:
        home = Path(name)
        home.chmod(0o755)
        (linuxproc,) = Path("/usr/lib").glob("*/slurm-wlm/proctrack_linuxproc.so")
        source = Path(__file__).with_name("proctrack_task.c")
        linking = [f"-Wl,--no-as-needed,-rpath,{linuxproc.parent}", linuxproc]
        run("cc", "-shared", "-fPIC", source, *linking, "-o", home / "proctrack_task.so")
        tracking = os.environ.get("PACELINE_TEST_PROCTRACK", "task")
        settings = CONFIG.format(home=home, ports=_free_ports(), plugins=linuxproc.parent, tracking=tracking)
        (home / "slurm.conf").write_text(settings)
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(*command):
            log = daemons.enter_context((home / f"{command[0]}.log").open("w"))
            # They outlive a Ctrl-C, so that their jobs can be cancelled, but they never outlive pytest.
            guarded = ["setpriv", "--pdeathsig=TERM", *command]
            process = subprocess.Popen(guarded, stdout=log, stderr=log, start_new_session=True)
            daemons.callback(process.wait)
            daemons.callback(process.terminate)
            return process

        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        wait_until((home / "munge.sock").exists, 30)
        processes = [start("slurmctld", "-D"), start("slurmd", "-D", "-N", "localhost")]
        # Shown if a test has failed.
        daemons.callback(lambda: print(*(log.read_text() for log in home.glob("*.log")), sep="\n"))
        wait_until(lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout, 60)
        try:
            yield processes
        finally:
            run("scancel", "--user=root")
            wait_until(lambda: not run("squeue", "--noheader"), 90)


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]
