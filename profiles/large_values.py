"""Large arguments and results: pyqs beside Ray, Dask and ProcessPoolExecutor, each with two workers.

    python profiles/large_values.py [--peers ray dask] [--kinds array bytes] [--rounds 3] [--huge GIB]

Every value that goes there and back is a new one, so no cache can answer for it.
"""

import argparse
import contextlib
import logging
import os
import random
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
from harness import check, median_of, table, timed

import pyqs

MB = 2**20
WORKERS = 2
TRIPS, SHARERS = 10, 60
PAYLOADS = {"1 kB": 1000, "10 kB": 10_000, "100 kB": 100_000, "1 MB": 1_000_000}

KINDS = {
    "array": lambda size: np.random.default_rng().random(size // 8),
    "bytes": os.urandom,
    "data frame": lambda size: pd.DataFrame(np.random.default_rng().random((size // 64, 8))),
    "list of floats": lambda size: np.random.default_rng().random(size // 32).tolist(),  # 32 bytes each in memory
}


def echo(value):
    return value


def pick(value, index):
    return value.iat[index, 0] if isinstance(value, pd.DataFrame) else value[index]


def same(one, other):
    return np.array_equal(one, other) if isinstance(one, np.ndarray | pd.DataFrame) else one == other


@contextlib.contextmanager
def executor_pool(executor):
    """A pool is (submit, wait for one result)."""
    with executor:
        yield executor.submit, lambda future: future.result()


@contextlib.contextmanager
def ray_pool():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())  # or Ray saves one in the home directory
    import ray

    ray.init(
        address="local",
        num_cpus=WORKERS,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        logging_level=logging.ERROR,
    )
    remote = {function: ray.remote(function) for function in (echo, pick)}
    try:
        yield lambda function, *args: remote[function].remote(*args), ray.get
    finally:
        ray.shutdown()


@contextlib.contextmanager
def dask_pool():
    from distributed import Client, LocalCluster

    warnings.filterwarnings("ignore", "Sending large graph")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield lambda *call: client.submit(*call, pure=False), lambda future: future.result()


POOLS = {
    "pyqs": lambda: executor_pool(pyqs.Cluster(WORKERS)),
    "ray": ray_pool,
    "dask": dask_pool,
    "ProcessPoolExecutor": lambda: executor_pool(ProcessPoolExecutor(WORKERS)),
}


def one_at_a_time(pool, make, count):
    """Median milliseconds for one value to go there and back."""
    submit, wait = pool

    def trip(value):
        seconds, result = timed(lambda: wait(submit(echo, value)))
        check(same(result, value), "a value came back changed")
        return seconds

    return 1000 * statistics.median(trip(make()) for _ in range(count))


def all_at_once(pool, make, count):
    """Milliseconds a value, when all are submitted before the first result is taken, and all results are kept."""
    submit, wait = pool
    values = [make() for _ in range(count)]
    seconds, results = timed(lambda: [wait(future) for future in [submit(echo, value) for value in values]])
    check(all(map(same, results, values)), "a value came back changed")
    return 1000 * seconds / count


def sharing(pool, make):
    """Milliseconds for all of the tasks that share one argument."""
    submit, wait = pool
    value, indices = make(), random.sample(range(100_000), SHARERS)
    seconds, results = timed(lambda: [wait(future) for future in [submit(pick, value, index) for index in indices]])
    check(results == [pick(value, index) for index in indices], "a task saw another value")
    return 1000 * seconds


def measure(pool, rounds, kinds):
    """Milliseconds for each case."""
    all_at_once(pool, lambda: KINDS["data frame"](MB), 4 * WORKERS)  # the workers start, and import pandas
    figures = {}
    for kind in kinds:
        large, shared = (lambda size=size, make=KINDS[kind]: make(size) for size in (32 * MB, 16 * MB))
        figures[f"32 MB {kind}, there and back"] = one_at_a_time(pool, large, 2 * rounds)
        figures[f"32 MB {kind}, each of {TRIPS} at once"] = median_of(
            rounds, lambda make=large: all_at_once(pool, make, TRIPS)
        )
        figures[f"{SHARERS} submits share a 16 MB {kind}"] = median_of(rounds, lambda make=shared: sharing(pool, make))
    for name, size in PAYLOADS.items():
        small = lambda size=size: os.urandom(size)  # noqa: E731
        figures[f"{name} of bytes, there and back"] = one_at_a_time(pool, small, 40 * rounds)
        figures[f"{name} of bytes, each of 200 at once"] = median_of(rounds, lambda m=small: all_at_once(pool, m, 200))
    return figures


def try_huge(gib):
    """One array there and back, with the longest that a small task took meanwhile."""
    array = np.arange(int(gib * 2**30) // 8)
    with pyqs.Cluster(WORKERS) as cluster, ThreadPoolExecutor(1) as thread:
        list(cluster.map(abs, range(100)))
        trip = thread.submit(timed, lambda: cluster.submit(echo, array).result())
        longest = 0
        while not trip.done():
            longest = max(longest, timed(lambda: cluster.submit(abs, -1).result())[0])
    seconds, result = trip.result()
    check(np.array_equal(result, array), "the array came back changed")
    print(f"{gib:g} GiB there and back: {seconds:.1f} s; the slowest small task meanwhile: {1000 * longest:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers = list(POOLS)[1:]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--huge", type=float, metavar="GIB", help="only send one array of this size there and back")
    options = parser.parse_args()
    if options.huge:
        try_huge(options.huge)
        return
    columns = {}
    for name in ["pyqs", *options.peers]:
        # Dask looks at every item of a list, and would take minutes.
        kinds = [kind for kind in options.kinds if (name, kind) != ("dask", "list of floats")]
        with POOLS[name]() as pool:
            columns[name] = measure(pool, options.rounds, kinds)
    rows = [[case, *(column.get(case, "") for column in columns.values())] for case in columns["pyqs"]]
    print(table(["milliseconds", *columns], rows))


if __name__ == "__main__":
    main()
