"""`pyqs-server --profile`, in a test run and on real workers."""

import io
import itertools
import json
import pstats
import re

import pytest

from pyqs.monitor.timeline import Track, write_trace

LIVE = ("--port", 0, "--execute-node", 2)
BOTH = pytest.mark.parametrize("mode", [("--test",), LIVE], ids=["test", "live"])

DEFINITION = """
    import asyncio, os, threading, time, pyqs

    def inner():
        time.sleep(0.02)

    def work(n, self=None):
        inner()
        return n

    async def later():
        await asyncio.sleep(0)
        inner()
        return "awaited"

    def meet(n):
        space = pyqs.current().space
        space.write(("here", n))
        space.read(("here", 1 - n))

    def show(server, result):
        time.sleep(0.01)
        print(result)

    @pyqs.define_server
    def main(server, args):
        for task in {tasks}:
            server.queue.add(task)
"""


@pytest.fixture
def profile(write, start):
    def profile(tasks, *flags):
        return start("pyqs-server", write("server.py", DEFINITION.format(tasks=tasks)), "--profile", *flags).wait()

    return profile


def calls(file):
    return {name: row[1] for (_, _, name), row in pstats.Stats(str(file)).stats.items()}


def spans(file):
    return [event for event in json.loads(file.read_text())["traceEvents"] if event["ph"] == "X"]


def seconds(run, name):
    return float(re.search(rf"^{name} +([\d.]+) s", run.stderr, re.MULTILINE)[1])


@BOTH
def test_every_call_is_in_the_profile_and_the_timeline(profile, mode, tmp_path):
    run = profile("""[pyqs.Task(work, args=[n], kwargs={"self": 1}, hook=show, note='"<') for n in range(10)]""", *mode)
    assert sorted(run.succeed().split()) == list("0123456789")
    assert calls(tmp_path / "pyqs-profile-1.pstats") == {"work": 10, "inner": 10, "<built-in method time.sleep>": 10}
    assert re.search(r"10 .* server.py:\d+\(inner\)", run.stderr)
    events = spans(tmp_path / "pyqs-profile-1.trace.json")
    assert {event["name"] for event in events} == {f'task {n} ("<)' for n in range(1, 11)}
    assert all(event["ts"] > 0 and event["dur"] >= 20_000 for event in events)
    for one, following in itertools.pairwise(events):
        assert one["tid"] != following["tid"] or one["ts"] + one["dur"] <= following["ts"]
    assert seconds(run, "tasks") == pytest.approx(sum(event["dur"] for event in events) / 1e6, abs=0.001)
    assert seconds(run, "hooks") >= 0.1
    assert "unprofiled" not in run.stderr


def test_all_workers_are_merged(profile, tmp_path):
    profile("[pyqs.Task(meet, args=[n]) for n in range(2)]", *LIVE).succeed()
    assert calls(tmp_path / "pyqs-profile-1.pstats")["meet"] == 2
    assert len({event["tid"] for event in spans(tmp_path / "pyqs-profile-1.trace.json")}) == 2


def test_slow_pickling_is_transfer_and_a_slow_hook_is_waiting(profile):
    slow = "type('Slow', (), {'__reduce__': lambda self: (time.sleep, (0.3,))})()"
    run = profile(f"[pyqs.Task(id, args=[{slow}], hook=lambda *_: time.sleep(0.2)), pyqs.Task(int)]", "--test")
    assert seconds(run, "transfer") >= 0.3
    assert seconds(run, "waiting") >= 0.2


@BOTH
def test_async_and_failing_tasks_are_profiled(profile, mode, tmp_path):
    run = profile("[pyqs.Task(later, hook=show), pyqs.Task(lambda: inner() / 2)]", *mode)
    assert (run.status, run.stdout) == (1, "awaited\n")
    assert "profiling.py" not in run.stderr.partition("Profile:")[0]
    assert calls(tmp_path / "pyqs-profile-1.pstats")["inner"] == 2
    assert len(spans(tmp_path / "pyqs-profile-1.trace.json")) == 2


def test_a_lost_worker_has_sent_its_earlier_tasks(profile, tmp_path):
    run = profile(
        "[pyqs.Task(time.sleep, args=[2.1]), pyqs.Task(time.sleep, args=[600], timeout=0.3)]", "-p0", "--execute-node=1"
    )
    assert [event["name"] for event in spans(tmp_path / "pyqs-profile-1.trace.json")] == ["task 1"]
    assert seconds(run, "unprofiled") >= 0.3


def test_an_unpicklable_argument_is_still_named(profile):
    run = profile("[pyqs.Task(work, args=[1, threading.Lock()])]", "--test")
    assert "a call of work: argument 2" in run.stderr


def test_an_earlier_profile_is_kept(profile, tmp_path):
    for count in 1, 2:
        profile(f"[pyqs.Task(inner)] * {count}", "--test", "--profile-to", "new/folder").succeed()
    assert [calls(tmp_path / f"new/folder/pyqs-profile-{n}.pstats")["inner"] for n in (1, 2)] == [1, 2]


def test_a_run_without_tasks_writes_nothing(profile, tmp_path):
    run = profile("[]", "--test")
    assert run.status == 0
    assert "nothing was written" in run.stderr
    assert not list(tmp_path.glob("pyqs-profile*"))


def test_the_timeline_corrects_a_workers_clock_by_its_quickest_message():
    track, file = Track(1, "far", 1, [(1, None, 5000.5, 5001.0)]), io.StringIO()
    for sent, received in (5001, 11.25), (5002, 12), (5003, 13.5):
        track.compare_clocks(sent, received)
    write_trace(file, [track], origin=10)
    event = json.loads(file.getvalue())["traceEvents"][-1]
    assert (event["ts"], event["dur"]) == (500_000, 500_000)
