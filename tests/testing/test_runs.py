"""`pyqs.testing`, as a user's test suite calls it."""

import asyncio
import concurrent.futures
import gc
import itertools
import sqlite3
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import pyqs
from pyqs.errors import NotPicklable, UsageError
from pyqs.testing import RunFailed, count_tasks, run_definition, run_task
from tests.support import ROOT, wait_until


def queueing(*tasks):
    return lambda server, args: [server.queue.add(task) for task in tasks]


def generating(tasks):
    return lambda server, args: server.add_task_generator(tasks)


def fibonacci(n):
    if n < 2:
        return n
    cluster = pyqs.current().cluster
    before = pyqs.current().id
    futures = [cluster.submit(fibonacci, n - step) for step in (1, 2)]
    total = sum(future.result() for future in futures)
    assert pyqs.current().id == before
    return total


def test_a_definition_file_runs_with_its_hooks(capsys):
    report = run_definition(ROOT / "examples/simple/server.py")
    assert (report.done, report.failed, report.results) == (1, 0, [32])
    assert capsys.readouterr().out == "Result is 32\n"


def test_two_definitions_may_have_modules_of_one_name(write):
    path = list(sys.path)
    for folder, factor in ("a", 2), ("b", 3):
        write(f"{folder}/scaling.py", f"def scale(x): return {factor} * x")
        file = write(
            f"{folder}/server.py",
            """
            import pyqs, scaling
            @pyqs.option_parser
            def options(parser):
                parser.add_argument("x", type=int)
            @pyqs.define_server
            def main(server, args):
                server.queue.add(pyqs.Task(scaling.scale, args=[args.x]))
            """,
        )
        assert run_definition(file, [7]).results == [7 * factor]
    assert sys.path == path


def test_each_hook_runs_before_the_next_task_in_order_of_priority(capsys):
    def task(n):
        return pyqs.Task(print, args=["task", n], priority=n % 2, hook=lambda server, _: print("hook", n))

    run_definition(queueing(*map(task, range(200))))
    order = [*range(1, 200, 2), *range(0, 200, 2)]
    assert capsys.readouterr().out.splitlines() == [f"{what} {n}" for n in order for what in ("task", "hook")]


def test_the_limit_ends_an_endless_generator_after_exactly_that_many():
    hooked = []
    tasks = (pyqs.Task(abs, args=[-n], hook=lambda server, n: hooked.append(n)) for n in itertools.count())
    report = run_definition(generating(tasks), limit=5)
    assert hooked == report.results == [0, 1, 2, 3, 4]
    assert report.was_cut_short


@pytest.mark.parametrize(("limit", "finishes"), [(1, False), (2, True)])
def test_finish_hooks_run_only_if_all_was_done(limit, finishes):
    finished = []

    def main(server, args):
        queueing(pyqs.Task(int), pyqs.Task(int))(server, args)
        server.add_hook("finish", finished.append)

    report = run_definition(main, limit=limit)
    assert (bool(finished), report.was_cut_short) == (finishes, not finishes)


def test_exit_in_a_hook_runs_no_further_task():
    assert run_definition(queueing(pyqs.Task(int, hook=lambda server, _: server.exit()), pyqs.Task(int))).done == 1


def test_arguments_and_results_are_pickled():
    numbers = [1]
    assert run_task(pyqs.Task(lambda items: items.append(2) or items, args=[numbers])) == [1, 2]
    assert numbers == [1]
    with pytest.raises(UsageError, match=r"argument 1.*cannot be pickled") as caught:
        run_task(pyqs.Task(id, args=[threading.Lock()]))
    assert NotPicklable.__name__ in str(caught.value)
    with pytest.raises(pyqs.RemoteError, match="could not be pickled"):
        run_task(pyqs.Task(lambda: threading.Lock()))


def test_sizes_include_what_travels_as_a_blob():
    report = run_definition(queueing(pyqs.Task(lambda data: data * 3, args=[b"x" * 100_000]), pyqs.Task(int)))
    assert 100_000 < report.call_bytes.most < 102_000
    assert 150_000 < report.result_bytes.mean < 151_000
    assert report.results == [b"x" * 300_000, 0]


def divide():
    return 1 / 0


def test_an_unhandled_failure_fails_the_test_with_its_traceback():
    with pytest.raises(RunFailed, match=r"(?s)task 2 \(bad\) failed.*1 / 0.*ZeroDivisionError.*1 of 2 tasks failed"):
        run_definition(queueing(pyqs.Task(int), pyqs.Task(divide, note="bad")))


def test_an_assertion_in_a_hook_fails_the_test():
    def check(server, result):
        assert result == 1

    with pytest.raises(RunFailed, match="assert 0 == 1"):
        run_definition(queueing(pyqs.Task(int, hook=check)))


def test_a_handled_failure_is_reported():
    report = run_definition(queueing(pyqs.Task(int, args=["x"], on_error=lambda server, error: None)))
    assert (report.done, report.failed, [type(error) for error in report.errors]) == (0, 1, [ValueError])


def test_retries_come_at_once_and_count_as_one_task():
    def flaky():
        if pyqs.current().attempt < 15:  # minutes of back-off in a real run
            raise OSError
        return pyqs.current().attempt

    report = run_definition(queueing(pyqs.Task(flaky, retries=20), pyqs.Task(int)), limit=1)
    assert (report.results, report.done, report.failed) == ([15], 1, 0)


def test_every_group_and_width_is_served():
    tasks = [pyqs.Task(abs, args=[n], group=f"g{n}", cpus=64 * n + 1, gpus=n) for n in range(3)]
    assert run_definition(queueing(*tasks)).results == [0, 1, 2]


def test_a_task_past_its_timeout_is_pointed_out(caplog):
    run_task(pyqs.Task(time.sleep, args=[0.02], timeout=0.001))
    assert "would end it at its timeout" in caplog.text


_database = {}


def connect():
    _database["connection"] = sqlite3.connect(":memory:")  # which refuses any other thread


def query(text):
    print(_database["connection"].execute("select ?", [text]).fetchone()[0])


def test_initialization_tasks_and_finalization_share_one_thread(capsys):
    def main(server, args):
        server.set_initialization_task(pyqs.Task(connect))
        server.set_finalization_task(pyqs.Task(query, args=["last"]))
        server.add_task_generator(pyqs.Task(query, args=["task"]) for _ in itertools.count())

    run_definition(main, limit=2)
    _database.pop("connection").close()
    assert capsys.readouterr().out == "task\ntask\nlast\n"


@pytest.mark.parametrize(("kind", "printed"), [("initialization", ""), ("finalization", "ran\n")])
def test_a_failing_chore_fails_the_run(kind, printed, capsys):
    def main(server, args):
        getattr(server, f"set_{kind}_task")(pyqs.Task(lambda: 1 / 0))
        server.queue.add(pyqs.Task(print, args=["ran"]))

    with pytest.raises(RunFailed, match=f"(?s)the {kind} task failed.*ZeroDivisionError"):
        run_definition(main)
    assert capsys.readouterr().out == printed


def test_tasks_and_hooks_share_the_tuple_space():
    seen = []

    def double():
        space = pyqs.current().space
        space.write(("out", 2 * space.take(("in", int))[1]))

    def main(server, args):
        server.space.write(("in", 21))
        server.queue.add(pyqs.Task(double, hook=lambda server, _: seen.append(server.space.take(("out", None)))))

    run_definition(main)
    assert seen == [("out", 42)]


def test_files_travel_both_ways_and_temporary_ones_go(write, tmp_path):
    def shout(files):
        file = pyqs.Temporary.file("loud.txt")
        file.write_text(Path(files.paths[0]).read_text().upper())
        return file, pyqs.Transfer.enqueue(file)

    task = pyqs.Task(shout, args=[pyqs.FileList(write("quiet.txt", "hello"))])
    temporary, name = run_task(task, file_directory=tmp_path / "out")
    assert (tmp_path / "out" / name).read_text() == "HELLO"
    assert not temporary.exists()


def test_without_a_directory_hooks_see_files_that_are_then_dropped():
    seen = {}

    def send():
        file = pyqs.Temporary.file()
        file.write_text("hello")
        return pyqs.Transfer.enqueue(file)

    def read(server, name):
        seen[server.file_directory] = (server.file_directory / name).read_text()

    run_definition(queueing(pyqs.Task(send, hook=read)))
    assert [(folder.exists(), text) for folder, text in seen.items()] == [(False, "hello")]


def test_a_hook_is_not_inside_a_task():
    with pytest.raises(RunFailed, match="only inside a task"):
        run_definition(queueing(pyqs.Task(int, hook=lambda server, _: pyqs.current())))


def test_nested_tasks_run_and_do_not_count():
    report = run_definition(queueing(*(pyqs.Task(fibonacci, args=[n]) for n in (8, 6, 5))), limit=2)
    assert (report.results, report.done) == ([21, 8], 2)


def test_every_way_of_waiting_for_nested_tasks_works():
    def parent():
        cluster = pyqs.current().cluster.options(gpus=1)
        chained = cluster.submit(abs, cluster.submit(int, "-3"))
        concurrent.futures.wait([chained])

        async def awaiting():
            return await asyncio.wrap_future(cluster.submit(abs, -4))

        return chained.result(), asyncio.run(awaiting()), sum(cluster.map(abs, range(-50, 0)))

    assert run_task(pyqs.Task(parent, cpus=2, gpus=1)) == (3, 4, 1275)


def test_runs_leave_no_thread_or_descriptor_behind():
    def census():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    run_task(pyqs.Task(fibonacci, args=[3]))
    before = census()
    for _ in range(10):
        run_task(pyqs.Task(fibonacci, args=[3]))
    wait_until(lambda: all(now <= then for now, then in zip(census(), before, strict=True)), timeout=5)


def test_counting_runs_nothing_and_passes_waits(capsys):
    def rounds():
        for _ in range(3):
            yield from (pyqs.Task(print) for _ in range(10))
            yield pyqs.WAIT

    def main(server, args):
        server.queue.add(pyqs.Task(print))
        server.add_task_generator(rounds())
        server.add_hook("finish", print)

    count = count_tasks(main)
    assert (count.tasks, count.queued, count.generators[0].waits, count.is_complete) == (31, 1, 3, True)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("item", "tasks"), [(pyqs.Task(int), 100), (pyqs.WAIT, 0)])
def test_counting_an_endless_generator_ends(item, tasks):
    count = count_tasks(generating(itertools.repeat(item)), limit=100)
    assert (count.tasks, count.is_complete) == (tasks, False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_definition(queueing(), limit=0), "at least 1"),
        (lambda: run_definition(queueing(), "-n 3"), "list of words"),
        (lambda: run_definition("absent.py"), "cannot read"),
        (lambda: run_task(abs), "wrap it in one"),
        (lambda: count_tasks(generating([1])), "wrap it in one"),
        (lambda: run_definition(queueing(pyqs.NamedTask("resize", b""))), "no Gearman workers"),
    ],
)
def test_wrong_calls_say_what_to_do(call, message):
    with pytest.raises(UsageError, match=message):
        call()
