"""`imap`, futures as arguments, and tasks inside tasks."""

import asyncio
import concurrent.futures
import itertools
import multiprocessing
import threading
import time

import pytest

import pyqs
from tests.support import is_alive, wait_until
from tests.tasks import add, echo, fail


def test_imap_reads_an_endless_input_only_a_little_ahead(cluster):
    source = itertools.count()
    assert list(itertools.islice(cluster.imap(echo, source), 10)) == list(range(10))
    assert next(source) < 10_000


def test_imap_yields_while_its_input_waits(cluster):
    more = threading.Event()

    def slow_input():
        yield 1
        more.wait(30)
        yield 2

    results = cluster.imap(echo, slow_input())
    assert next(results) == 1 and not more.is_set()
    more.set()
    assert list(results) == [2]


def test_unordered_imap_passes_a_slow_item(cluster, gate):
    results = cluster.imap(lambda n: n or gate.wait(n), range(5), ordered=False)
    assert sorted(itertools.islice(results, 4)) == [1, 2, 3, 4]
    gate.open()
    assert list(results) == [0]


def test_leaving_the_loop_cancels_the_rest(cluster, gate):
    for _ in cluster.imap(lambda n: n and gate.wait(n), itertools.count()):
        wait_until(lambda: len(gate.arrivals) == 2)
        break
    wait_until(lambda: not any(is_alive(pid) for pid, _ in gate.arrivals))
    assert cluster.submit(echo, 1).result(30) == 1


def test_an_error_in_the_input_comes_after_the_results_before_it(cluster):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(cluster.imap(echo, (6 // n for n in [3, 2, 0, 1])))
    assert seen == [2, 3]


def test_a_future_stands_for_its_result_wherever_it_is(cluster):
    one, two = cluster.submit(echo, 1), cluster.submit(echo, 2)
    assert cluster.submit(echo, value={"a": [one, two, one]}).result() == {"a": [1, 2, 1]}
    assert list(cluster.map(add, [one, 5, two], [two, 5, 1])) == [3, 10, 3]


def test_a_waiting_task_holds_no_slot():
    outside = concurrent.futures.Future()
    with pyqs.Cluster(1) as cluster:
        waiting = cluster.submit(add, outside, 1)
        assert cluster.submit(echo, "free").result(30) == "free"
        outside.set_result(1)
        assert waiting.result(30) == 2


def test_long_chains_and_wide_fan_ins(cluster):
    link = 0
    for _ in range(2000):
        link = cluster.submit(add, link, 1)
    assert link.result(100) == 2000
    assert cluster.submit(sum, [cluster.submit(echo, n) for n in range(20_000)]).result(100) == sum(range(20_000))


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_a_chain_ends_with_its_head(cluster, gate, how):
    head = link = cluster.submit(lambda: fail(KeyError(gate.wait("k"))))
    for _ in range(5000):
        link = cluster.submit(echo, link)
    gate.open() if how == "fails" else cluster.cancel(head)
    with pytest.raises(KeyError if how == "fails" else concurrent.futures.CancelledError):
        link.result(60)


def fibonacci(n):
    if n < 2:
        return n
    cluster = pyqs.current().cluster
    first = cluster.submit(fibonacci, n - 1)
    return sum(cluster.map(fibonacci, [n - 2])) + first.result()


def test_tasks_submit_and_wait_with_one_worker():
    def by_wait():
        futures = [pyqs.current().cluster.submit(echo, n) for n in range(3)]
        return len(concurrent.futures.wait(futures).done)

    with pyqs.Cluster(1) as cluster:
        assert cluster.submit(fibonacci, 7).result(60) == 13
        assert cluster.submit(by_wait).result(60) == 3


def test_cancelling_a_task_cancels_its_children(cluster, gate):
    parent = cluster.submit(lambda: pyqs.current().cluster.submit(gate.wait).result())
    ((child, _),) = wait_until(lambda: gate.arrivals)
    cluster.cancel(parent)
    wait_until(lambda: not is_alive(child))


def test_a_task_starts_its_own_pools(cluster):
    def work():
        import joblib

        with multiprocessing.Pool(2) as pool, pyqs.Cluster(1) as inner:
            by_joblib = joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (-3, -4))
            return pool.map(abs, [-1, -2]) + by_joblib + [inner.submit(abs, -5).result()]

    assert cluster.submit(work).result(60) == [1, 2, 3, 4, 5]


def test_current_works_only_inside_a_task(cluster):
    assert list(cluster.map(lambda _: pyqs.current().id, range(3))) == [1, 2, 3]
    with pytest.raises(pyqs.Error, match="only inside a task"):
        pyqs.current()


def by_as_completed(cluster):
    return [future.result() for future in concurrent.futures.as_completed(cluster.submit(nap, n) for n in range(4))]


def by_asyncio(cluster):
    async def gather():
        return await asyncio.gather(*(asyncio.wrap_future(cluster.submit(nap, n)) for n in range(4)))

    return asyncio.run(gather())


def by_threads(cluster):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda n: cluster.submit(nap, n).result(), range(4)))


def by_joblib(cluster):
    import joblib

    with joblib.parallel_config(backend=cluster.joblib_backend()):
        return joblib.Parallel()(joblib.delayed(nap)(n) for n in range(4))


def nap(value):
    time.sleep(0.03)
    return value


@pytest.mark.parametrize("way", [by_as_completed, by_asyncio, by_threads, by_joblib])
def test_no_way_of_waiting_inside_a_task_deadlocks(way):
    with pyqs.Cluster(1) as cluster:
        future = cluster.submit(lambda: way(pyqs.current().cluster))
        concurrent.futures.wait([future], timeout=60)
        cluster.cancel(future)
    assert sorted(future.result()) == [0, 1, 2, 3]


def test_a_task_has_its_cpu_back_before_it_goes_on_after_a_wait():
    def span():
        return time.monotonic(), nap(0), time.monotonic()

    def parent():
        first, second = (pyqs.current().cluster.submit(span) for _ in range(2))
        concurrent.futures.wait([first])
        return span(), second.result()

    with pyqs.Cluster(1) as cluster:
        earlier, later = sorted(cluster.submit(parent).result(60))
    assert earlier[2] <= later[0]


def test_a_lazy_map_and_the_space_keep_their_cluster_alive():
    assert list(pyqs.Cluster(1).imap(abs, range(3))) == [0, 1, 2]
    assert pyqs.Cluster(1).space.read_all(("anything",)) == []
