"""Which process or thread spends the CPU, in the cases where pyqs is slowest: python profiles/cpu.py"""

import os
import sys
from collections import Counter
from pathlib import Path

import psutil
from harness import check, figure, server, timed, use_scratch_home
from interfaces import DEFINITION
from workloads import echo

import pyqs

sys.path.append(str(Path(__file__).parent.parent))
from tests.testbed.sshd import Sshd, make_bare_python


def cpu_seconds(top):
    """Those of a server's process by thread, and of all its other relatives by name."""
    spent = Counter()
    for thread in top.threads():
        spent["main thread" if thread.id == top.pid else "other threads"] += thread.user_time + thread.system_time
    for process in psutil.Process().children(recursive=True):
        if process != top:
            spent[process.name()] += sum(process.cpu_times()[:2])
    return spent


def report(title, count, unit, action, top=None):
    top = top or psutil.Process()
    before = cpu_seconds(top)
    seconds, _ = timed(action)
    parts = [f"{name} {figure(1e6 * spent / count)}" for name, spent in (cpu_seconds(top) - before).most_common()]
    print(f"{title}, microseconds a {unit}: wall {figure(1e6 * seconds / count)}; CPU: {', '.join(parts)}")


def hooks(home, count=1_000_000):
    (home / "job.py").write_text(DEFINITION)
    with server(home / "job.py", "--no-journal", "--no-progress", "--serve", "--", count) as (process, _):
        report("hooks", count, "task", process.stdout.readline, psutil.Process(process.pid))


def payloads(where, cluster, count=2000):
    values = [os.urandom(100_000) for _ in range(count)]

    def there_and_back():
        check([future.result() for future in [cluster.submit(echo, value) for value in values]] == values, where)

    there_and_back()
    report(f"100 kB {where}", count, "task", there_and_back)


def files(home, cluster, megabytes=500):
    (home / "large").write_bytes(os.urandom(1_000_000) * megabytes)
    report("a file over SSH", megabytes, "MB", lambda: cluster.submit(pyqs.Transfer.enqueue, home / "large").result())
    check((cluster.file_directory / "large").stat().st_size == megabytes * 1_000_000, "the file")


if __name__ == "__main__":
    home = use_scratch_home()
    hooks(home)
    with pyqs.Cluster(2) as local:
        payloads("locally", local)
    with (
        Sshd(make_bare_python(home / "bare")) as sshd,
        pyqs.Cluster(hosts=sshd.node(processes=2), file_directory=home / "received") as remote,
    ):
        payloads("over SSH", remote)
        files(home, remote)
