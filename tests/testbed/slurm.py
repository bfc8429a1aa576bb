"""A real Slurm: a login node with the controller, and a compute node with 8 CPUs, each in its own network.

The files are the machine's own, as on a cluster with a shared file system.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import require, wait_until
from tests.testbed.network import Namespace

LOGIN, COMPUTE = "10.77.0.1", "10.77.0.2"


class Slurm:
    def __init__(self, stack):
        programs = {name: require(name) for name in ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")}
        folder = self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        # The login node's name is one that resolves everywhere, and that leads the compute node astray.
        self.login, self.compute = (stack.enter_context(Namespace(name)) for name in ("localhost", "compute"))
        self.login.connect(LOGIN, self.compute, COMPUTE)
        for name in "state", "spool":
            (folder / name).mkdir()
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 wants systemd
        settings = f"""
            ClusterName=pyqs
            SlurmctldHost=localhost({LOGIN})
            SlurmUser=root
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
            KillWait=3
            ReturnToService=2
            NodeName=compute NodeAddr={COMPUTE} CPUs=8 RealMemory=1000
            PartitionName=main Nodes=compute Default=YES
        """
        (folder / "slurm.conf").write_text("".join(f"{line.strip()}\n" for line in settings.splitlines()))
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        subprocess.run([programs["mungekey"], f"--keyfile={folder}/munge.key"], check=True)
        munge_files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start(stack, self.login, programs["munged"], "-F", "-f", f"--socket={folder}/munge", *munge_files)
        wait_until((folder / "munge").exists, what="munged")
        self._start(stack, self.login, programs["slurmctld"], "-D")
        wait_until(lambda: ":6817" in self.login.run(require("ss"), "-ltn"), what="slurmctld")
        self._start(stack, self.compute, programs["slurmd"], "-D")
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%T").strip() == "idle", what="the compute node")

    def _start(self, stack, host, *command):
        env = {"PATH": os.environ["PATH"], **self.env}  # without the mark of the test that happens to be first
        with (self.folder / "log").open("a") as log:
            daemon = subprocess.Popen([*host.enter, *command], env=env, stdout=log, stderr=log)
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)

    def run(self, *command):
        return self.login.run(*command, env=os.environ | self.env)

    def jobs(self, states="pending,running,completing"):
        return self.run("squeue", "-h", "-o", "%i", "-t", states).split()

    def python(self, start, *args):
        """Run Python on the login node, through the `start` fixture."""
        enter = self.login.enter
        again = f"import os, sys; os.execv({enter[0]!r}, [*{enter}, sys.executable, *sys.argv[1:]])"
        return start("python", "-c", again, *args, env=os.environ | self.env)


@pytest.fixture(scope="session")
def slurm_cluster(session_home):
    with contextlib.ExitStack() as stack:
        yield Slurm(stack)


@pytest.fixture
def slurm(slurm_cluster, home):
    """The cluster. A test must leave its queue empty."""
    yield slurm_cluster
    try:
        wait_until(lambda: not slurm_cluster.jobs(), what="the queue to empty")
    finally:
        slurm_cluster.run("scancel", "--partition=main")


@pytest.fixture
def login_node(slurm, make_sshd):
    """An sshd on Slurm's login node, which the test's own process can reach."""
    return make_sshd(inside=slurm.login, env=slurm.env)
