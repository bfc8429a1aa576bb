"""`server.handle` and `NamedTask`."""

import json
import os
import re
import signal

import pytest

from tests.gateways import clients as g
from tests.support import ROOT, wait_until

HANDLERS = """
    import os, pathlib, time, pyqs

    def work(data):
        if data == b"raise":
            raise ValueError("no good")
        if data == b"crash":
            os._exit(3)
        if data == b"text":
            return "text"
        if data.startswith(b"wait"):
            pathlib.Path(data.decode()).write_text(str(os.getpid()))
            while not os.path.exists("go"):
                time.sleep(0.01)
        print("did", data.decode())
        return data.upper()

    @pyqs.define_server
    def main(server, args):
        server.handle("work", work)
"""


@pytest.fixture
def handling(gateways, write):
    return lambda *flags, **options: gateways(write("jobs.py", HANDLERS), *flags, **options)


def producer(server):
    client = server.beanstalk()
    client.ask(b"use work")
    return client


def counts(client):
    stats = client.stats(b"stats-tube work")
    return tuple(int(stats[f"current-jobs-{state}"]) for state in ("ready", "reserved", "buried"))


def test_the_example(gateways, run):
    server = gateways(ROOT / "examples/gateways/server.py", "--execute-node", 1)
    where = "-h", "127.0.0.1", "-p", server.gearman_port
    assert run("gearman", *where, "-f", "factorize", 600851475143) == "600851475143 = 71 * 839 * 1471 * 6857\n"


def test_a_tube_is_served_on_the_nodes_and_a_bad_job_costs_only_itself(handling):
    server = handling("--execute-node", 2)
    client = producer(server)
    for body in b"raise", b"text", b"crash", *(b"%d" % number for number in range(200)):
        client.ask(g.put(body))
    wait_until(lambda: counts(client) == (0, 0, 2))
    assert [client.stats(b"stats-job %d" % id)["state"] for id in (1, 3)] == ["buried"] * 2
    wait_until(lambda: set(map(int, re.findall(r"did (\d+)", server.stdout))) == set(range(200)))
    assert re.search(r"line 6, in work\n(.*\n)?ValueError: no good", server.stderr)


def test_a_gearman_client_gets_the_result_or_the_error_without_its_traceback(handling):
    client = handling("--execute-node", 1).gearman()
    client.ask(g.OPTION_REQ, b"exceptions")
    for data, kind, answer in [
        (b"hello", g.WORK_COMPLETE, b"HELLO"),
        (b"raise", g.WORK_EXCEPTION, b"ValueError: no good"),
        (b"text", g.WORK_EXCEPTION, b"TypeError: a handler must return bytes or None, not str; encode it"),
    ]:
        handle = client.submit(b"work", data, g.SUBMIT_JOB)
        assert client.reply() == (kind, handle + b"\0" + answer)


def test_jobs_stay_in_their_tube_until_the_nodes_have_room(handling, start, tmp_path):
    server = handling()
    client = producer(server)
    for number in range(20):
        client.ask(g.put(b"wait%d" % number))
    assert counts(client) == (20, 0, 0)
    start("pyqs-node", server.uri)
    wait_until((tmp_path / "wait0").exists)
    assert counts(client)[0] >= 15
    (tmp_path / "go").touch()
    wait_until(lambda: counts(client) == (0, 0, 0))


@pytest.mark.parametrize("stop, left", [(signal.SIGKILL, 1), (signal.SIGTERM, 0)], ids=["kill", "term"])
def test_a_running_job_is_finished_or_comes_back_when_the_server_stops(handling, gateways, tmp_path, stop, left):
    server = handling("--execute-node", 1)
    producer(server).ask(g.put(b"wait"))
    wait_until((tmp_path / "wait").exists)
    os.kill(server.pid, stop)
    (tmp_path / "go").touch()
    server.wait()
    assert counts(producer(gateways(after=server))) == (left, 0, 0)


def test_named_tasks_go_to_outside_workers_by_priority(gateways, write, program):
    definition = """
        import pyqs

        @pyqs.define_server
        def main(server, args):
            show = lambda server, outcome: print(repr(outcome))
            for data, priority in (b"low", -1), (b"in parts\\n", 0), (b"higher", 2), (b"highest", 7.5):
                server.queue.add(pyqs.NamedTask("upper", data, hook=show, priority=priority))
            server.queue.add(pyqs.NamedTask("broken", b"", on_error=lambda server, error: print(error)))
    """
    server = gateways(write("named.py", definition))
    where = "-h", "127.0.0.1", "-p", server.gearman_port, "-w"
    program("gearman", *where, "-n", "-f", "upper", "--", "tr", "a-z", "A-Z")
    wait_until(lambda: "LOW" in server.stdout)
    program("gearman", *where, "-f", "broken", "--", "sh", "-c", "echo sorry; false")
    assert server.succeed().splitlines() == [
        *("b'HIGHEST'", "b'HIGHER'", r"b'IN PARTS\n'", "b'LOW'"),
        "job 5 of gearman:broken failed: sorry",
    ]


def test_clients_see_none_of_the_servers_own_work_and_their_pickles_stay_bytes(gateways, write, tmp_path):
    definition = """
        import pyqs

        @pyqs.define_server
        def main(server, args):
            server.queue.add(pyqs.Task(print, group="nobody"))
            server.space.write(("default", 1))
            server.handle("echo", bytes)
    """
    server = gateways(write("own.py", definition), "--execute-node", 1)
    beanstalk, gearman = server.beanstalk(), server.gearman()
    assert [beanstalk.ask(line) for line in (b"peek 1", b"delete 1", b"stats-tube tasks")] == [b"NOT_FOUND"] * 3
    assert beanstalk.ask(b"reserve-with-timeout 0") == b"TIMED_OUT"
    assert gearman.rows(b"status") == [b"echo\t0\t0\t1"]
    pickle = b"cos\nmkdir\n(Vunpickled\ntR."
    handle = gearman.submit(b"echo", pickle, g.SUBMIT_JOB)
    assert gearman.reply() == (g.WORK_COMPLETE, handle + b"\0" + pickle)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "call, flags, message",
    [
        ("server.handle('a', len)", [], "needs a gateway"),
        ("server.handle('a b', len)", ["--beanstalk", 0], "cannot name a tube"),
        ("server.handle(len, 'a')", ["--gearman", 0], "named by a string"),
        ("server.handle('a', 'len')", ["--gearman", 0], "must be a function"),
        ("server.handle('a', __import__('socket').socket().send)", ["--gearman", 0], "cannot be pickled"),
        ("server.queue.add(pyqs.NamedTask('a', b''))", ["--beanstalk", 0], "--gearman"),
        ("server.queue.add(pyqs.NamedTask('a', b'', priority='high'))", ["--gearman", 0], "must be a number"),
    ],
)
def test_a_mistake_in_the_definition_is_explained(start, write, call, flags, message):
    definition = write("wrong.py", f"import pyqs\n@pyqs.define_server\ndef main(server, args): {call}")
    server = start("pyqs-server", definition, "-p", 0, *flags).wait()
    assert server.status == 2 and message in server.stderr


def test_pyqs_manage_lists_retries_pauses_and_purges_a_queue(handling, start):
    def manage(command, *words):
        return start("pyqs-manage", command, server.uri, *words).succeed()

    server = handling("--execute-node", 1)
    client = producer(server)
    client.ask(g.put(b"raise"))
    server.gearman().submit(b"work", b"raise")
    wait_until(lambda: server.stderr.count("ValueError: no good") == 2)
    server.process.kill()
    server.wait()

    server = handling("--execute-node", 1, after=server)
    client = producer(server)
    queues = {queue["name"]: queue for queue in json.loads(manage("status", "--json"))["queues"]}
    for name in "beanstalk:work", "gearman:work":
        assert queues[name]["buried"] == 1
        assert "ValueError: no good" in manage("jobs", name)
    manage("pause", "beanstalk:work")
    manage("retry", "beanstalk:work")
    client.ask(g.put(b"good"))
    assert counts(client) == (2, 0, 0)
    manage("resume", "beanstalk:work")
    wait_until(lambda: counts(client) == (0, 0, 1))
    manage("purge", "beanstalk:work")
    assert counts(client) == (0, 0, 0)
