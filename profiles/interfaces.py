"""Hooks, the journal, watching, imap and joblib, each beside its peer: python profiles/interfaces.py"""

import json
import multiprocessing
import os
import statistics
import subprocess
import threading
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import joblib
from harness import BIN, check, median_of, server, table, timed, use_scratch_home
from workloads import echo

import pyqs

DASHBOARD_PORT, TOKEN = 13599, os.urandom(16).hex()
DEFINITION = """
import time, pyqs

def echo(value):
    return value

@pyqs.option_parser
def options(parser):
    parser.add_argument("count", type=int)

@pyqs.define_server
def main(server, args):
    seen = []

    def keep(server, result):
        seen.append(result)

    def tasks():
        yield pyqs.Task(abs, args=[0])
        yield pyqs.WAIT
        started = time.perf_counter()
        yield from (pyqs.Task(echo, args=(n,), hook=keep) for n in range(args.count))
        yield pyqs.WAIT
        print(args.count / (time.perf_counter() - started))
        assert sorted(seen) == list(range(args.count))

    server.add_task_generator(tasks())
"""


def rate(count, action):
    def once():
        seconds, results = timed(lambda: list(action(range(count))))
        check(results == list(range(count)), action)
        return count / seconds

    return median_of(3, once)


def hooks(definition, count, *flags, workers=2):
    with server(definition, *flags, "--", count, workers=workers) as (process, _):
        over = threading.Event()
        if "--dashboard" in flags:
            threading.Thread(target=watch, args=[over], daemon=True).start()
        figure = float(process.stdout.readline())
        over.set()
        check(process.wait() == 0, "the hooks' results")
        return figure


def watch(over):
    """Read the dashboard's data and the metrics once a second, as a browser and Prometheus would."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not over.wait(1):
        for path in "status", "metrics":
            opener.open(f"http://127.0.0.1:{DASHBOARD_PORT}/{path}?token={TOKEN}").read()


def status_seconds(count):
    with pyqs.Cluster(1) as cluster:
        stuck = cluster.options(group="absent")
        for number in range(count):
            stuck.submit(abs, number)
        cluster.status()
        command = [BIN / "pyqs-manage", "status", cluster.uri, "--json"]
        check(json.loads(subprocess.check_output(command))["tasks"]["waiting"] == count, "the count of waiting tasks")
        seconds = median_of(5, lambda: timed(lambda: subprocess.check_output(command))[0])
        cluster.shutdown(cancel_futures=True)
        return seconds


def through_joblib(backend, items):
    return joblib.Parallel(n_jobs=2, backend=backend)(joblib.delayed(echo)(item) for item in items)


def joblib_rates(*backends):
    """In turns, since they differ by less than the machine drifts."""
    rounds = [[rate(100_000, partial(through_joblib, backend)) for backend in backends] for _ in range(5)]
    return map(statistics.median, zip(*rounds, strict=True))


if __name__ == "__main__":
    os.environ["PYQS_DASHBOARD_TOKEN"] = TOKEN
    definition = use_scratch_home() / "job.py"
    definition.write_text(DEFINITION)
    with ProcessPoolExecutor(2) as pool:
        peer = rate(20_000, lambda items: [future.result() for future in [pool.submit(echo, n) for n in items]])
    with multiprocessing.Pool(2) as pool:
        pool_imap = rate(50_000, lambda items: pool.imap(echo, items))
    with pyqs.Cluster(2) as cluster:
        imap = rate(2_000_000, lambda items: cluster.imap(echo, items))
        loky, ours = joblib_rates("loky", cluster.joblib_backend())
    bare = median_of(3, lambda: hooks(definition, 300_000, "--no-journal", "--no-progress"))
    journalled = median_of(3, lambda: hooks(definition, 300_000, "--no-progress"))
    watched = median_of(3, lambda: hooks(definition, 300_000, "--dashboard", DASHBOARD_PORT))
    rows = [
        ["hooks over TCP, no journal", bare, "ProcessPoolExecutor", peer],
        ["hooks over TCP, journal", journalled, "ProcessPoolExecutor", peer],
        ["the same, with progress and the dashboard read", watched, "the row above", journalled],
        ["imap", imap, "Pool.imap", pool_imap],
        ["joblib", ours, "its default backend", loky],
    ]
    print(table(["empty tasks a second", "pyqs", "peer", "", "ratio"], [[*row, row[1] / row[3]] for row in rows]))
    hooks(definition, 1_000_000, "--no-progress")
    seconds, _ = timed(lambda: hooks(definition, 1_000_000, "--resume", "--no-progress", workers=0))
    print(f"Resuming a million finished tasks: {seconds:.1f} s")
    print(f"pyqs-manage status with a million tasks queued: {status_seconds(1_000_000):.2f} s")
