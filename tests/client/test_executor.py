"""`Cluster` keeps the contract of `concurrent.futures.Executor`."""

import asyncio
import concurrent.futures
import os
import random
import threading
import time

import psutil
import pytest

import pyqs
from tests.support import wait_until
from tests.tasks import add, echo, fail


def occupy(cluster, gate):
    futures = [cluster.submit(gate.wait, "blocker") for _ in range(2)]
    wait_until(lambda: len(gate.arrivals) == 2)
    return futures


def test_futures_are_standard_ones(cluster):
    futures = [cluster.submit(pow, 2, exp=n) for n in range(20)]
    assert isinstance(futures[0], concurrent.futures.Future)
    assert concurrent.futures.wait(futures, timeout=30).not_done == set()
    assert sorted(f.result() for f in concurrent.futures.as_completed(futures)) == [2**n for n in range(20)]


def test_callbacks_run_and_may_submit(cluster):
    second = concurrent.futures.Future()
    cluster.submit(echo, 1).add_done_callback(lambda first: second.set_result(cluster.submit(add, first.result(), 1)))
    assert second.result(30).result(30) == 2


@pytest.mark.parametrize(
    "inputs",
    [
        [range(30_000)],
        [[]],
        [["a", b"b", None, 1.5, (1, "c"), [1], {"d": {2}}, "x" * 100_000, (1, [2])]],
        [range(50), "abcdefghij", [[n] for n in range(20)]],
    ],
)
def test_map_gives_what_the_builtin_gives(cluster, inputs):
    def function(first, *rest):
        return (first, *rest) if rest else first

    assert list(cluster.map(function, *inputs)) == list(map(function, *inputs))


def test_map_raises_at_the_bad_item_or_returns_its_exception(cluster):
    results = cluster.map(lambda x: 10 // x, [5, 2, 0, 1])
    assert [next(results), next(results)] == [2, 5]
    with pytest.raises(ZeroDivisionError):
        next(results)
    kept = list(cluster.map(lambda x: 10 // x, [5, 0, 1], return_exceptions=True))
    assert kept[::2] == [2, 10] and isinstance(kept[1], ZeroDivisionError)


def test_map_times_out(cluster, gate):
    with pytest.raises(TimeoutError):
        list(cluster.map(gate.wait, [1], timeout=0.05))


def test_map_reads_no_further_than_its_buffer(cluster):
    source = iter(range(100))
    assert next(cluster.map(echo, source, buffersize=5)) == 0
    assert next(source) <= 6


def test_items_and_results_are_captured_one_by_one(cluster):
    def same_list():
        shared = []
        for number in range(100):
            shared[:] = [number]
            yield shared

    def reuse(item, box=[0]):  # noqa: B006
        box[0] = item.pop()
        return box

    assert list(cluster.map(reuse, same_list())) == [[number] for number in range(100)]


def test_a_cancelled_future_never_runs_even_if_a_worker_had_it_in_hand(cluster, gate):
    list(cluster.map(echo, range(5000)))  # so that workers ask for large batches
    futures = [cluster.submit(gate.wait, number) for number in range(40)]
    assert all(future.cancel() for future in futures[:29:-1])
    wait_until(lambda: len(gate.arrivals) == 2)
    running = futures[int(gate.values[0])]
    assert running.running() and not running.cancel()
    gate.open()
    concurrent.futures.wait(futures, timeout=30)
    assert sorted(map(int, gate.values)) == list(range(30))


def test_shutdown_waits_refuses_and_can_cancel(gate):
    cluster = pyqs.Cluster(2)
    running = occupy(cluster, gate)
    waiting = cluster.submit(echo)
    cluster.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        cluster.submit(echo)
    assert waiting.cancelled()
    gate.open()
    cluster.shutdown()
    assert [future.result(0) for future in running] == ["blocker"] * 2


def test_results_of_a_map_outlive_the_cluster():
    with pyqs.Cluster(1) as cluster:
        results = cluster.map(echo, range(10))
    assert list(results) == list(range(10))


def test_a_script_that_never_shuts_down_still_finishes_its_tasks(script):
    program = script("""
        import pyqs, time
        pyqs.Cluster(1).submit(lambda: (time.sleep(0.2), print("finished")))
    """)
    assert "finished" in program.succeed()


def test_many_threads_submit_at_once(cluster):
    def use(base):
        return [future.result() for future in [cluster.submit(add, base, n) for n in range(500)]]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(8))) == [list(range(base, base + 500)) for base in range(8)]


def test_asyncio_callers_and_async_tasks(cluster):
    async def double(x):
        await asyncio.sleep(0)
        return 2 * x

    async def main():
        return await asyncio.get_running_loop().run_in_executor(cluster, double, 21)

    assert asyncio.run(main()) == 42
    assert list(cluster.map(double, range(3))) == [0, 2, 4]


@pytest.mark.parametrize("processes", [0, -1])
def test_a_cluster_needs_a_process(processes):
    with pytest.raises(ValueError, match="at least 1"):
        pyqs.Cluster(processes)


def test_what_cannot_be_pickled_is_named_at_once(cluster):
    with pytest.raises(pyqs.Error, match=r"argument 'value', of type _thread\.lock"):
        cluster.submit(echo, value=threading.Lock())
    with pytest.raises(pyqs.Error, match=r"item 2 of the input, of type _thread\.lock"):
        cluster.map(echo, [1, 2, threading.Lock()])
    assert cluster.submit(echo, 1).result() == 1


def test_workers_share_no_random_state(cluster, gate):
    import numpy

    def draw():
        gate.wait()
        return random.random(), numpy.random.random()

    futures = [cluster.submit(draw) for _ in range(2)]
    wait_until(lambda: len(gate.arrivals) == 2)
    gate.open()
    assert len({number for future in futures for number in future.result()}) == 4


def test_the_callers_environment_is_left_alone():
    import Pyro5

    before = dict(os.environ), Pyro5.config.as_dict()
    with pyqs.Cluster(1) as cluster:
        cluster.options(cpus=1).submit(os.putenv, "A", "b").result()
    assert (dict(os.environ), Pyro5.config.as_dict()) == before


def test_an_idle_cluster_does_not_poll(cluster):
    list(cluster.map(time.sleep, [0.01] * 4))
    family = psutil.Process().children(recursive=True)

    def switches():
        threads = [psutil.Process(thread.id) for process in family for thread in process.threads()]
        return sum(thread.num_ctx_switches().voluntary for thread in threads)

    def is_still():
        before = switches()
        threading.Event().wait(0.3)
        return switches() == before

    assert wait_until(is_still)


def test_priority_orders_waiting_tasks(gate):
    with pyqs.Cluster(1) as cluster:
        cluster.submit(gate.wait, "first")
        wait_until(lambda: gate.arrivals)
        for priority in 0, 5, -1, 9:
            last = cluster.options(priority=priority).submit(gate.sign, priority)
        assert not last.running()  # also makes sure that the server has them all
        gate.open()
    assert gate.values == ["first", "9", "5", "0", "-1"]


def test_a_slow_task_holds_up_neither_the_results_before_it_nor_the_tasks_behind(cluster, gate):
    list(cluster.map(echo, range(5000)))
    before = [cluster.submit(echo, n) for n in range(50)]
    slow = cluster.submit(gate.hold_the_gil)
    after = [cluster.submit(echo, n) for n in range(50)]
    assert [future.result(30) for future in before + after] == [*range(50), *range(50)]
    assert not slow.done()


def test_a_failing_initializer_breaks_the_cluster_once(caplog):
    with (
        pyqs.Cluster(2, initializer=fail, initargs=[OSError("no licence")]) as cluster,
        pytest.raises(concurrent.futures.BrokenExecutor) as raised,
    ):
        cluster.submit(echo).result(30)
    assert str(raised.value.__cause__) == "no licence"
    assert caplog.text.count("OSError: no licence") == 1


def test_an_initializer_that_crashes_does_not_loop():
    with (
        pyqs.Cluster(1, initializer=os._exit, initargs=[3]) as cluster,
        pytest.raises(concurrent.futures.BrokenExecutor) as raised,
    ):
        cluster.submit(echo).result(30)
    assert "exited with status 3" in str(raised.value.__cause__)
