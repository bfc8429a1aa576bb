"""What `pyqs-manage`, the dashboard and the metrics can see and do."""

import pytest

from pyqs.definition.runner import Runner
from pyqs.gateways.keeper import Keeper
from pyqs.gateways.service import Service, Settings
from pyqs.server.hub import Hub
from pyqs.wire.address import Address
from tests.gateways import clients as g
from tests.gateways.bench import Bench
from tests.support import is_alive, wait_until


@pytest.fixture(params=["beanstalk", "gearman"])
def queue(request):
    """A queue whose job 1 is running, 2 has failed in a handler, 3 and 4 are ready and 5 is delayed."""
    bench = Bench()
    peer, broker = getattr(bench, request.param)(), bench.tubes if request.param == "beanstalk" else bench.functions
    for body, delay in (b"one", 0), (b"two", 0), (b"\x1b[31m\xff", 0), (b"x" * 100, 0), (b"later", 4 * 10**9):
        if broker is bench.tubes:
            peer.say(g.put(body, delay=delay))
        else:
            peer.packets(g.SUBMIT_JOB_EPOCH, b"default", b"", b"%d" % delay, body)
    broker.lend(broker.jobs.get(1))
    broker.lend(broker.jobs.get(2))
    broker.fail(broker.jobs.get(2), "summary", "the traceback")
    peer.stopped = []
    peer.keeper, peer.name = Keeper(broker, lambda: 0, peer.stopped.append), f"{request.param}:default"
    return peer


def states(queue):
    return {job["id"]: job["state"] for job in queue.keeper.list_jobs(queue.name, 100)}


def test_a_queue_and_its_jobs_are_described(queue):
    [summary] = queue.keeper.describe_queues()
    assert [summary[key] for key in ("name", "ready", "delayed", "running", "buried")] == [queue.name, 2, 1, 1, 1]
    assert queue.keeper.list_jobs(queue.name, 4) == [
        {"id": 1, "state": "running", "note": "one"},
        {"id": 2, "state": "buried", "note": "two", "error": "the traceback"},
        {"id": 3, "state": "ready", "note": r"\x1b[31m\\xff"},
        {"id": 4, "state": "ready", "note": "x" * 80 + "..."},
    ]


@pytest.mark.parametrize(
    "action, job, touched, left",
    [
        ("purge", None, 4, {1: "running"}),
        ("cancel", None, 4, {2: "buried"}),
        ("cancel", 1, 1, {2: "buried", 3: "ready", 4: "ready", 5: "delayed"}),
        ("retry", None, 1, {1: "running", 2: "ready", 3: "ready", 4: "ready", 5: "delayed"}),
        ("retry", 3, 0, {1: "running", 2: "buried", 3: "ready", 4: "ready", 5: "delayed"}),
        ("purge", 99, 0, {1: "running", 2: "buried", 3: "ready", 4: "ready", 5: "delayed"}),
    ],
)
def test_an_action_touches_the_jobs_that_it_should(queue, action, job, touched, left):
    assert (queue.keeper.control(action, queue.name, job), states(queue)) == (touched, left)
    assert (1 in [job.id for job in queue.stopped]) == (1 not in left)


def test_a_paused_queue_hands_out_nothing_until_it_is_resumed(queue):
    queue.keeper.control("pause", queue.name, None)
    is_tube = queue.name.startswith("beanstalk")
    assert queue.say(b"reserve\r\n" if is_tube else g.request(g.CAN_DO, b"default") + g.request(g.PRE_SLEEP)) == b""
    assert queue.keeper.describe_queues()[0]["reason"] == "the queue is paused"
    queue.keeper.control("resume", queue.name, None)
    assert queue.say().startswith(b"RESERVED 3 " if is_tube else b"\0RES\0\0\0\6")


def test_a_failed_job_keeps_its_traceback_and_a_cancelled_one_has_its_handler_stopped(start, connect, tmp_path):
    hub, port = Hub(Address(path=str(tmp_path / "hub"))), g.free_port()
    runner, pid_file = Runner(hub), tmp_path / "pid"
    hub.start()
    with runner.closing:
        runner.closing.callback(hub.close)
        Service(runner, Settings(Address("127.0.0.1", port), None, None, 0, False, None, 0))
        runner.server.handle("default", exec)
        hub.loop.call(runner.hold, None, False)
        start("pyqs-node", hub.address.uri)
        client, [keeper] = connect(g.Beanstalk, port), hub.keepers
        client.ask(g.put(b"1 / 0"))
        client.ask(g.put(b"import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(100)"))
        pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
        assert hub.loop.call(keeper.control, "cancel", "beanstalk:default", 2) == 1
        wait_until(lambda: not is_alive(pid))
        [failed] = hub.loop.call(keeper.list_jobs, "beanstalk:default", 10)
        assert "Traceback" in failed["error"] and "ZeroDivisionError" in failed["error"]
