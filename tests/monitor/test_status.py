import json
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

import pyqs
from pyqs.monitor.display import reading_of
from pyqs.wire.address import Address
from pyqs.wire.channel import Channel
from tests.support import wait_until


def test_it_says_why_each_queue_waits(served):
    server = served("""
        for name in "ab":
            add(Task(gate, args=[name], note=f"gate {name}"))
        add(Task(gate, args=["c"], group="gpu"))
        add(Task(gate, args=["d"], group="wide", cpus=4))
    """)
    wait_until(lambda: server.queue()["reason"] == "no node is connected")
    server.node("--group", "wide")
    snapshot = server.until(running=1, waiting=3)
    assert {queue["name"]: (queue["ready"], queue["running"], queue["reason"]) for queue in snapshot["queues"]} == {
        "tasks": (1, 1, "its workers are busy"),
        "group:gpu": (1, 0, "no node is in the group 'gpu'"),
        "group:wide": (1, 0, "no node in the group 'wide' has 4 cpus"),
    }
    [node] = snapshot["nodes"]
    assert (node["state"], [(task["id"], task["note"]) for task in node["running"]]) == ("working", [(1, "gate a")])
    server.call("signal_node", "node-sleep", 1)
    assert "asleep" in server.queue()["reason"]


def test_ten_thousand_alike_failures_read_as_one(served):
    server = served("""
        add(Task(needs, args=["x"]))
        server.add_task_generator(Task(fail, args=[n]) for n in range(10_000))
    """)
    assert server.call("status")["more_to_come"]
    server.node()
    many, one = server.until(failed=10_001)["failures"]
    assert (many["count"], many["error"], many["ids"]) == (10_000, "ValueError: bad input 0", [2, 3, 4, 5, 6])
    assert "in fail" in many["traceback"]
    assert (one["count"], one["error"]) == (1, "LookupError: no x")


def test_a_task_that_waits_for_its_retry_shows_its_error(served):
    server = served("add(Task(fail, args=[7], retries=100))")
    server.node()
    jobs = wait_until(lambda: [job for job in server.call("list_jobs", "tasks", 9) if job["state"] == "delayed"])
    assert jobs[0]["error"] == "ValueError: bad input 7"
    assert jobs[0]["attempt"] > 1


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)
    return path.name


def test_a_map_is_counted_by_its_items_and_one_of_them_can_be_cancelled(tmp_path):
    with pyqs.Cluster(1) as cluster, Channel(Address.parse(cluster.uri)) as channel:
        results = cluster.map(wait_for, [tmp_path / "gate"] * 300, return_exceptions=True)
        try:
            wait_until(lambda: cluster.status()["tasks"]["running"] and cluster.status()["tasks"]["added"] == 300)
            snapshot = cluster.status()
            jobs = channel.call("list_jobs", "tasks", 3)
            channel.call("control_job", "cancel", None, 200)
        finally:
            (tmp_path / "gate").touch()
        assert (snapshot["tasks"]["waiting"], snapshot["queues"][0]["ready"]) == (299, 299)
        assert [(job["id"], job["state"]) for job in jobs] == [(1, "running"), (2, "ready"), (3, "ready")]
        results = list(results)
        assert isinstance(results.pop(199), CancelledError)
        assert results == ["gate"] * 299
        snapshot = json.loads(json.dumps(cluster.status()))
        assert snapshot["tasks"] == dict(added=300, waiting=0, running=0, done=299, failed=0, cancelled=1)  # noqa: C408
        assert sum(snapshot["throughput"]["done"]) == 299


def test_a_cluster_says_that_it_has_no_hooks():
    with pyqs.Cluster(1) as cluster, Channel(Address.parse(cluster.uri)) as channel:
        for request in ("exit_server",), ("send_data", "x"):
            with pytest.raises(pyqs.Error, match="ends with its script"):
                channel.call(*request)


@pytest.mark.parametrize("action, was_paused", [("cancel", False), ("purge", True)])
def test_the_server_answers_while_a_long_queue_is_emptied(served, action, was_paused):
    server = served("for n in range(100_000): add(Task(abs, args=[n], on_error=lambda server, error: None))")
    server.until(added=100_000)
    if was_paused:
        server.call("control_queue", "pause", "tasks")
    seen = []
    with ThreadPoolExecutor() as threads, Channel(Address.parse(server.uri)) as channel:
        channel.call("status")
        emptying = threads.submit(server.call, "control_queue", action, "tasks")
        while not emptying.done():
            seen.append(channel.call("status")["queues"][0])
    assert emptying.result() == {"tasks": 100_000}
    assert {queue["paused"] for queue in seen if 0 < queue["ready"] < 100_000} == {True}
    assert (server.queue()["ready"], server.queue()["paused"]) == (0, was_paused)


def test_no_time_left_is_promised_while_a_task_cannot_start(served):
    server = served("""
        for n in range(20):
            add(Task(abs, args=[n]))
        add(Task(abs, args=[1], group="absent"))
    """)
    server.node()
    snapshot = server.until(done=20)
    assert snapshot["rate"] and snapshot["seconds_left"] is None
    assert "left" not in reading_of(snapshot).describe()
