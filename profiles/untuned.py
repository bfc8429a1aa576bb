"""Each workload through each interface, beside ProcessPoolExecutor: python profiles/untuned.py [WORKLOAD ...]"""

import contextlib
import functools
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import workloads
from harness import check, median_of, server, table, timed, use_scratch_home
from workloads import FAILS, GROUPS, WORKLOADS

import pyqs

sys.path.append(str(Path(__file__).parent.parent))
from tests.testbed.sshd import Sshd, make_bare_python

GROUP_FLAGS = [f"--group={group}" for group in GROUPS]
THREADS = "8 threads"


def by_submit(executor, calls):
    views = {}

    def view(options):
        key = tuple(options.items())
        if key not in views:
            views[key] = executor.options(**options) if hasattr(executor, "options") else executor
        return views[key]

    futures = [
        (view(options) if options else executor).submit(f, *args, **kwargs) for f, args, kwargs, options, _ in calls
    ]
    return [FAILS if future.exception() else future.result() for future in futures]


def by_threads(executor, calls):
    size = len(calls) // 8
    with ThreadPoolExecutor(8) as threads:
        parts = threads.map(lambda start: by_submit(executor, calls[start : start + size]), range(0, len(calls), size))
        return [result for part in parts for result in part]


def by_map(executor, calls):
    function, _, kwargs, _, _ = calls[0]
    results = executor.map(
        functools.partial(function, **kwargs), [call[1][0] for call in calls], return_exceptions=True
    )
    return [FAILS if isinstance(result, Exception) else result for result in results]


def rate(way, executor, calls):
    def once():
        seconds, results = timed(lambda: way(executor, calls))
        check(results == [call[4] for call in calls], f"{way.__name__} on {executor} gave {results[0]!r:.99}")
        return len(calls) / seconds

    return median_of(3, once)


def by_hooks(name):
    with server(workloads.__file__, "--no-journal", "--no-progress", "--", name, node_flags=GROUP_FLAGS) as (
        process,
        _,
    ):
        return float(process.stdout.read())


def row(name, pool, local, client, remote):
    calls = WORKLOADS["empty" if name == THREADS else name]()
    submit = by_threads if name == THREADS else by_submit
    try:
        pickle.dumps(calls[0][0])
        peer = rate(submit, pool, calls)
    except (AttributeError, pickle.PicklingError):
        peer = "cannot"
    hooks = "" if name == THREADS else by_hooks(name)
    mapped = "" if name == THREADS or calls[0][3] else rate(by_map, local, calls)
    return [
        name,
        peer,
        hooks,
        rate(submit, local, calls),
        mapped,
        rate(submit, client, calls),
        rate(submit, remote, calls),
    ]


if __name__ == "__main__":
    home = use_scratch_home()
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(2))
        pool.submit(abs, 0).result()  # forks now, before any thread exists
        sshd = stack.enter_context(Sshd(make_bare_python(home / "bare")))
        _, uri = stack.enter_context(server("--no-progress", node_flags=GROUP_FLAGS))
        executors = [
            stack.enter_context(pyqs.Cluster(hosts=[pyqs.Node(processes=2, group=GROUPS)])),
            stack.enter_context(pyqs.connect(uri)),
            stack.enter_context(pyqs.Cluster(hosts=[sshd.node(processes=2, group=GROUPS)])),
        ]
        rows = [row(name, pool, *executors) for name in sys.argv[1:] or [*WORKLOADS, THREADS]]
    print(table(["tasks a second", "ProcessPoolExecutor", "hooks", "submit", "map", "connect", "SSH"], rows))
