import os
import time

import pytest

import pyqs
from pyqs.node.resources import LoadWatch, usable_cores
from tests.support import wait_until
from tests.tasks import echo


def blas_threads():
    import numpy  # noqa: F401
    import threadpoolctl

    return threadpoolctl.threadpool_info()[0]["num_threads"]


@pytest.mark.parametrize(("set_by_user", "expected"), [({}, [1, 2, 1]), ({"OMP_NUM_THREADS": "1"}, [1, 1, 1])])
def test_blas_gets_the_tasks_cpus_unless_the_user_has_said(monkeypatch, set_by_user, expected):
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    with pyqs.Cluster(hosts=[pyqs.Node(processes=2, env=set_by_user)]) as cluster:
        assert [cluster.options(cpus=cpus).submit(blas_threads).result() for cpus in (1, 2, 1)] == expected


def test_cpus_and_gpus_are_never_oversubscribed():
    def work(cpus):
        start = time.monotonic()
        time.sleep(0.02)
        return start, time.monotonic(), cpus, os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    with pyqs.Cluster(hosts=[pyqs.Node(processes=4, env={"CUDA_VISIBLE_DEVICES": "5,GPU-a,9"})]) as cluster:
        widths = [(1, 1), (3, 1), (1, 2), (1, 1), (2, 1)] * 6
        futures = [cluster.options(cpus=cpus, gpus=gpus).submit(work, cpus) for cpus, gpus in widths]
        spans = [future.result(60) for future in futures]
    assert [len(span[3]) for span in spans] == [gpus for _, gpus in widths]
    for moment, *_ in spans:
        together = [span for span in spans if span[0] <= moment < span[1]]
        gpus = [gpu for span in together for gpu in span[3]]
        assert sum(span[2] for span in together) <= 4
        assert len(gpus) == len(set(gpus)) and set(gpus) <= {"5", "GPU-a", "9"}


def test_a_task_that_no_node_fits_is_reported_and_holds_back_nothing(cluster, caplog):
    wide = cluster.options(cpus=3).submit(echo, "wide")
    cluster.options(group="gpu").submit(echo)
    assert cluster.submit(echo, 1).result(30) == 1
    wait_until(lambda: "no node has 3 cpus" in caplog.text and "no node is in the group 'gpu'" in caplog.text)
    cluster.add(pyqs.Node(processes=3))
    assert wide.result(30) == "wide"


@pytest.mark.parametrize(
    ("files", "slurm", "expected"),
    [
        ({}, None, 64),
        ({}, "6", 6),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, None, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None, 64),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            "6",
            2,
        ),
    ],
)
def test_usable_cores(write, tmp_path, monkeypatch, files, slurm, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm or "")
    for name, text in files.items():
        write(name, text)
    assert usable_cores(tmp_path) == expected


def test_only_other_peoples_load_rests_a_node():
    watch, load = LoadWatch(2), 0
    for _ in range(100):  # the kernel's average, of eight workers of ours
        load += (8 - load) * 0.08
        assert not watch.is_busy(load, 8)
    assert watch.is_busy(load + 2.5, 8)


def test_a_resting_node_takes_nothing():
    with pyqs.Cluster(hosts=[pyqs.Node(processes=1, loadavg=0, group="resting"), pyqs.Node(processes=1)]) as cluster:
        resting = cluster.options(group="resting").submit(echo)
        assert len(set(cluster.map(lambda _: (time.sleep(0.01), os.getpid()), range(50)))) == 1
        assert resting.cancel()
