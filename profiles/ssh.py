"""SSH nodes against plain ssh and local nodes, on a private sshd: python profiles/ssh.py [--quick]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import check, median_of, table, timed

import pyqs

sys.path.append(str(Path(__file__).parent.parent))
from tests.testbed.network import Line
from tests.testbed.sshd import Sshd, make_bare_python

ROUNDS, EMPTY_TASKS, NAPS = (1, 50_000, 300) if "--quick" in sys.argv else (3, 100_000, 1000)
WORKERS, NAP, DELAY = 2, 0.01, 0.02


def first_result(sshd, client):
    """In a new interpreter, so that no import and no cache is warm."""
    source = f"""
import time
started = time.perf_counter()
import pyqs
node = pyqs.Node(ssh="testbed", ssh_config={str(sshd.config)!r}, ssh_client={client!r}, processes={WORKERS})
with pyqs.Cluster(hosts=[node]) as cluster:
    print(cluster.submit(abs, -7).result(), time.perf_counter() - started)
"""
    value, seconds = subprocess.check_output([sys.executable, "-c", source]).split()
    check(value == b"7", "the first result")
    return float(seconds)


def empty_rate(cluster):
    seconds, results = timed(lambda: [job.result() for job in [cluster.submit(abs, n) for n in range(EMPTY_TASKS)]])
    check(results == list(range(EMPTY_TASKS)), "empty tasks")
    return EMPTY_TASKS / seconds


def map_rate(cluster):
    seconds, results = timed(lambda: list(cluster.map(abs, range(EMPTY_TASKS))))
    check(results == list(range(EMPTY_TASKS)), "map")
    return EMPTY_TASKS / seconds


def transfer_rate(cluster):
    data = os.urandom(32_000_000)
    seconds, size = timed(lambda: cluster.submit(len, data).result())
    check(size == len(data), "a large argument")
    return len(data) / seconds / 1e6


def nap(_):
    started = time.perf_counter()
    time.sleep(NAP)
    return time.perf_counter() - started


def busy_percent(cluster):
    seconds, naps = timed(lambda: list(cluster.map(nap, range(NAPS))))
    check(len(naps) == NAPS and min(naps) >= NAP, "naps")
    return 100 * sum(naps) / (WORKERS * seconds)


def measure(node, *measures):
    with pyqs.Cluster(hosts=[node]) as cluster:
        list(cluster.map(nap, range(20)))
        return [median_of(ROUNDS, lambda one=one: one(cluster)) for one in measures]


def main(sshd, line):
    plain = ["ssh", "-F", sshd.config, "testbed", "true"]
    rates = empty_rate, map_rate, transfer_rate
    local = measure(pyqs.Node(processes=WORKERS), *rates, busy_percent)
    rows = [
        ["`ssh host true`", median_of(ROUNDS, lambda: timed(lambda: subprocess.check_call(plain))[0]), *"----"],
        ["local node", "-", *local],
    ]
    far = sshd.alias("far", Port=line.port)
    for client in "ssh", "asyncssh":
        start = median_of(ROUNDS, lambda client=client: first_result(sshd, client))
        near = measure(sshd.node(processes=WORKERS, ssh_client=client), *rates)
        delayed = measure(sshd.node(far, processes=WORKERS, ssh_client=client), busy_percent)
        rows.append([f"through {client}", start, *near, *delayed])
    header = ["", "first result (s)", "`submit` (tasks/s)", "`map` (tasks/s)", "32 MB (MB/s)", "busy (%)"]
    print(table(header, rows))
    print(f"\nbusy: {NAP * 1000:g} ms tasks; over SSH, with {DELAY * 1000:g} ms of delay each way")


with tempfile.TemporaryDirectory() as folder:
    os.environ["PYQS_HOME"] = folder
    with Sshd(make_bare_python(f"{folder}/bare")) as sshd, Line(sshd.port, DELAY) as line:
        main(sshd, line)
