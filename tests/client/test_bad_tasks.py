"""One bad input costs one result."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError

import pytest

import pyqs
from tests.support import is_alive, wait_until
from tests.tasks import echo, fail, segfault


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (segfault, "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(4), r"sys\.exit\(4\)"),
    ],
)
def test_a_crash_costs_one_result_and_three_tries(cluster, gate, crash, words):
    def work(number):
        if number == 700:
            gate.sign()
            crash()
        return number

    results = list(cluster.map(work, range(1000), return_exceptions=True))
    with pytest.raises(pyqs.WorkerCrashed, match=rf"task 701 \(work\) on {os.uname().nodename} .*{words}"):
        raise results.pop(700)
    assert results == [*range(700), *range(701, 1000)]
    assert len(gate.arrivals) == 3


def test_a_crash_repeats_none_of_the_submitted_tasks_before_it(cluster, gate):
    list(cluster.map(echo, range(5000)))
    futures = [cluster.submit(segfault) if n == 90 else cluster.submit(gate.sign, n) for n in range(100)]
    assert [future.exception(30) is None for future in futures] == [n != 90 for n in range(100)]
    assert len(gate.arrivals) == 99


def test_a_replaced_worker_is_initialized_again():
    with pyqs.Cluster(1, initializer=os.chdir, initargs=["/usr"]) as cluster:
        assert isinstance(cluster.submit(segfault).exception(), pyqs.WorkerCrashed)
        assert cluster.submit(os.getcwd).result() == "/usr"


class Awkward(Exception):
    def __init__(self, code, reason):
        super().__init__(f"code {code}: {reason}")
        self.code = code


class AwkwardFile(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "gone", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    "make",
    [
        lambda: Awkward(7, "why"),
        lambda: AwkwardFile("/a"),
        lambda: Frozen(3),
        lambda: KeyError("k"),
        lambda: StopIteration(1),
        lambda: subprocess.CalledProcessError(2, ["ls"], "out"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: ExceptionGroup("many", [Awkward(1, "a")]),
    ],
)
def test_an_exception_keeps_its_class_message_and_attributes(cluster, make):
    def work():
        raise make()

    error, original = cluster.submit(work).exception(), make()
    assert (type(error), str(error), vars(error)) == (type(original), str(original), vars(original))
    report = "".join(traceback.format_exception(error))
    assert "raise make()" in report and os.uname().nodename in report
    assert "calculator.py" not in report


def test_an_attribute_that_cannot_be_pickled_does_not_cost_the_class(cluster):
    def work():
        error = Awkward(7, "why")
        error.lock = threading.Lock()
        raise error

    error = cluster.submit(work).exception()
    assert type(error) is Awkward and error.code == 7 and "lock" in error.lock


class Exits:
    def __reduce__(self):
        return sys.exit, (3,)


class Unloadable:
    def __reduce__(self):
        return fail, (ValueError("not here"),)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ((threading.Lock,), "result, a lock, could not be pickled"),
        ((Unloadable,), "result could not be unpickled here: ValueError: not here"),
        ((Exits,), "result could not be unpickled here: SystemExit"),
        ((echo, Unloadable()), "task could not be unpickled on"),
        ((lambda: fail(ValueError(Unloadable())),), "raised ValueError: .*could not be unpickled here"),
        ((fail, KeyboardInterrupt()), "raised KeyboardInterrupt"),
    ],
)
def test_a_broken_step_is_named_and_fails_one_task(cluster, call, words):
    with pytest.raises(pyqs.RemoteError, match=words):
        cluster.submit(*call).result()
    results = list(cluster.map(lambda c: c[0](*c[1:]), [(echo, 1), call, (echo, 2)], return_exceptions=True))
    assert results[::2] == [1, 2] and isinstance(results[1], pyqs.RemoteError)


def test_retries_run_a_task_again(cluster):
    def flaky():
        return pyqs.current().attempt if pyqs.current().attempt > 2 else fail(OSError("again"))

    assert cluster.options(retries=2).submit(flaky).result() == 3
    assert isinstance(cluster.options(retries=1).submit(flaky).exception(), OSError)


def stuck_with_children(gate):
    for own_session in False, True:
        gate.sign(subprocess.Popen(["sleep", "600"], start_new_session=own_session).pid)
    gate.hold_the_gil(os.getpid())


def test_a_timeout_ends_the_task_and_its_children(cluster, gate):
    cluster.submit(gate.sign, 0).result()
    with pytest.raises(pyqs.TaskTimeout, match="timeout of 1 s"):
        cluster.options(timeout=1).submit(stuck_with_children, gate).result(30)
    wait_until(lambda: not any(is_alive(int(pid)) for pid in gate.values[1:]))
    assert len(gate.values) == 4


def test_a_timeout_counts_only_running_time():
    with pyqs.Cluster(1) as cluster:
        assert list(cluster.options(timeout=1).map(time.sleep, [0.15] * 8)) == [None] * 8


def test_cancel_ends_a_running_task_and_the_slot_goes_on(gate):
    with pyqs.Cluster(1) as cluster:
        future = cluster.submit(stuck_with_children, gate)
        wait_until(lambda: len(gate.arrivals) == 3)
        assert cluster.cancel(future)
        with pytest.raises(CancelledError):
            future.result()
        assert cluster.submit(echo, 1).result(30) == 1
        wait_until(lambda: not any(is_alive(int(pid)) for pid in gate.values))


@pytest.mark.parametrize(("end", "status"), [(sys.exit, 5), (echo, 0)])
def test_a_process_forked_by_a_task_does_not_become_a_worker(cluster, end, status):
    def work():
        if not (pid := os.fork()):
            return end(5)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert cluster.submit(work).result(30) == status


def test_an_exception_that_is_falsy_is_still_raised(cluster):
    class Empty(Exception):
        def __len__(self):
            return 0

    with pytest.raises(Empty):
        cluster.submit(fail, Empty()).result()


def test_a_missing_module_error_with_no_message_is_raised_as_itself(cluster):
    def work():
        raise ModuleNotFoundError(name="plugin")

    with pytest.raises(ModuleNotFoundError) as caught:
        cluster.submit(work).result(30)
    assert caught.value.name == "plugin"


def test_a_task_that_closes_stdout_harms_no_other():
    with pyqs.Cluster(1) as cluster:
        cluster.submit(lambda: sys.stdout.close())
        assert cluster.submit(print, "still open").exception() is None
