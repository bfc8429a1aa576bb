import functools
import os
import socket
import stat
import time

import pytest

import pyqs
from pyqs.launch.host.roster import Roster
from tests.support import wait_until

job_id = functools.partial(os.getenv, "SLURM_JOB_ID")  # a function of this module would need pytest in the job


def test_jobs_join_with_their_cores_and_keep_their_secrets(slurm, login_node, tmp_path):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 6:
            time.sleep(0.01)
        return socket.gethostname(), job_id()

    node = login_node.node(slurm={"cpus_per_task": 3}, count=2, env={"TOKEN": "hunter2"})
    with pyqs.Cluster(hosts=[node]) as cluster:
        places = {future.result(60) for future in [cluster.submit(meet, n) for n in range(6)]}
        assert places == {("compute", job) for job in slurm.jobs()} and len(places) == 2
        job_script = slurm.run("scontrol", "write", "batch_script", slurm.jobs()[0], "-")
        assert "start.sh" in job_script and "KEY" not in job_script and "hunter2" not in job_script
        [shared] = login_node.home.glob(".pyqs-*")
        for path in shared, shared / "key.pem", shared / "start.sh", shared / "code/pyqs/__init__.py":
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert not list(login_node.home.glob(".pyqs-*")) and not os.listdir(login_node.tmp)


def test_queued_jobs_are_cancelled_when_the_run_ends(slurm, login_node):
    with pyqs.Cluster(hosts=[login_node.node(slurm={"hold": True}, count=3)]):
        wait_until(lambda: len(slurm.jobs("pending")) == 3)
    assert not slurm.jobs()


def test_a_job_that_can_never_start_is_named_with_slurms_reason(slurm, login_node, caplog):
    with pyqs.Cluster(hosts=[login_node.node(slurm={"cpus_per_task": 99}, count=2)]):
        wait_until(lambda: "may never start: Slurm holds it for PartitionConfig" in caplog.text)


@pytest.mark.parametrize("ending", ["time limit", "scancel"])
def test_a_job_that_is_ended_costs_no_retry_and_is_replaced(slurm, login_node, tmp_path, ending):
    def task(first_job, name):
        if job_id() == first_job:
            (tmp_path / name).touch()
            time.sleep(200)
        return job_id()

    with pyqs.Cluster(hosts=[login_node.node(slurm={"time": 10, "cpus_per_task": 4})]) as cluster:
        first = cluster.submit(job_id).result(60)
        futures = [cluster.submit(task, first, name) for name in "abcd"]
        wait_until(lambda: len(os.listdir(tmp_path)) == 4)
        if ending == "scancel":
            slurm.run("scancel", first)
        else:
            slurm.run("scontrol", "update", f"JobId={first}", "EndTime=now")
        assert first not in [future.result(90) for future in futures]
        assert first in slurm.jobs("cancelled" if ending == "scancel" else "timeout")


def test_a_refusal_is_shown_in_sbatchs_words(slurm, login_node):
    with pytest.raises(pyqs.Error, match=r"(?s)testbed: sbatch refused.*invalid partition specified: nowhere"):
        pyqs.Cluster(hosts=[login_node.node(slurm={"partition": "nowhere"})])
    assert not list(login_node.home.glob(".pyqs-*"))


def test_jobs_that_cannot_start_end_the_run_with_their_log(slurm, login_node):
    node = login_node.node(slurm={}, setup='[ -z "$SLURM_JOB_ID" ] || { echo no such module; false; }')
    with pytest.raises(pyqs.Error, match=r"FAILED\s+no such module"), pyqs.Cluster(hosts=[node]) as cluster:
        cluster.submit(int).result(60)


def test_sbatch_on_this_machine_and_an_owner_that_is_killed(slurm, start, write, tmp_path):
    source = """
        import socket, time, pyqs
        cluster = pyqs.Cluster(hosts=[pyqs.Node(slurm={}), pyqs.Node(slurm={"hold": True})])
        print(cluster.submit(lambda: socket.gethostname()).result(), flush=True)
        time.sleep(100)
    """
    owner = slurm.python(start, write("owner.py", source))
    assert wait_until(lambda: owner.stdout or (owner.status is not None and owner.stderr)) == "compute\n"
    owner.process.kill()
    wait_until(lambda: not slurm.jobs() and not list(tmp_path.glob(".pyqs-*")))


def test_a_job_is_replaced_only_while_work_remains():
    roster = Roster(2)
    assert roster.wanted(has_work=False) == 2
    roster.submitted("1")
    roster.submitted("2")
    assert roster.update({"1": "TIMEOUT", "2": "RUNNING"}, now=0) == {"1": False}
    assert (roster.wanted(has_work=False), roster.wanted(has_work=True)) == (0, 1)


@pytest.mark.parametrize(("lifetime", "hopeless"), [(1, True), (3600, False)])
def test_only_jobs_that_fail_soon_are_given_up(lifetime, hopeless):
    roster = Roster(1)
    for job in "123":
        assert roster.wanted(has_work=True) == 1
        roster.submitted(job)
        roster.update({job: "RUNNING"}, now=0)
        roster.update({job: "FAILED"}, now=lifetime)
    assert roster.is_hopeless == hopeless
