"""A client that misbehaves costs bounded memory and disturbs nobody else."""

import contextlib
import resource
import socket
import threading

import psutil
import pytest

from tests.gateways import clients as g
from tests.support import missing, wait_until

MIB = 1 << 20


@pytest.fixture
def server(gateways):
    server = gateways("--no-journal", "--max-job-size", MIB)
    process = psutil.Process(server.pid)
    at_start = process.memory_info().rss
    server.growth = lambda: (process.memory_info().rss - at_start) / MIB
    return server


def serves_others(server):
    producer, gearman = server.beanstalk(), server.gearman()
    return producer.ask(g.put(b"x")).startswith(b"INSERTED") and gearman.submit(b"other", b"x")


def push_until_stuck(client, data, at_most):
    """How many bytes the server took before it stopped reading."""
    client.sock.settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        for sent in range(0, at_most, len(data)):  # noqa: B007
            client.sock.sendall(data)
    client.sock.settimeout(30)
    return sent


@pytest.mark.parametrize(
    "protocol, beginning, ending, reply",
    [
        ("beanstalk", b"put 0 0 1 %d\r\n" % (100 * MIB), b"\r\n", b"JOB_TOO_BIG"),
        ("beanstalk", b"use ", b"\r\n", b"BAD_FORMAT"),
        ("gearman", b"\0REQ\0\0\0\7" + (100 * MIB).to_bytes(4), b"", b"ARGUMENT_TOO_LARGE"),
        ("gearman", b"status ", b"\n", b"LINE_TOO_LONG"),
    ],
    ids=["beanstalk job", "beanstalk line", "gearman job", "gearman line"],
)
def test_what_is_too_long_is_not_kept(server, protocol, beginning, ending, reply):
    client = getattr(server, protocol)()
    client.sock.sendall(beginning)
    for _ in range(99):
        client.sock.sendall(b"x" * MIB)
    assert serves_others(server) and server.growth() < 20
    client.sock.sendall(b"x" * MIB + ending)
    assert reply in client.leave()


def test_a_client_that_does_not_read_is_not_served_until_it_does(server):
    client = server.beanstalk()
    client.ask(g.put(b"x" * MIB))
    client.sock.sendall(b"peek 1\r\n" * 200)
    assert serves_others(server) and server.growth() < 20
    assert all(len(client.reply()) > MIB for _ in range(200))


def test_requests_behind_a_waiting_reserve_are_not_read_without_end(server):
    client = server.beanstalk()
    client.sock.sendall(b"watch empty\r\nignore default\r\nreserve\r\n")
    assert push_until_stuck(client, b"stats\r\n" * 100_000, at_most=200 * MIB) < 100 * MIB
    assert serves_others(server) and server.growth() < 20


@pytest.fixture
def streaming(server):
    """A client, and a worker that sends it 200 MiB and then waits to be served."""
    client, worker = server.gearman(), server.gearman()
    handle = client.submit(b"f", b"", g.SUBMIT_JOB)
    worker.send(g.CAN_DO, b"f")
    worker.grab()

    def stream():
        for _ in range(200):
            worker.send(g.WORK_DATA, handle, b"x" * MIB)
        worker.send(g.WORK_COMPLETE, handle, b"done")

    thread = threading.Thread(target=stream)
    thread.start()
    yield client, worker, thread
    thread.join()


def test_a_worker_is_slowed_to_the_pace_of_its_client(server, streaming):
    client, _, thread = streaming
    wait_until(lambda: server.growth() > 25)
    assert serves_others(server) and thread.is_alive()
    for _ in range(200):
        assert client.reply()[0] == g.WORK_DATA and server.growth() < 150
    assert client.reply()[0] == g.WORK_COMPLETE


def test_a_client_that_stops_reading_is_dropped_so_that_its_worker_can_go_on(server, streaming):
    _, worker, thread = streaming
    thread.join()
    assert worker.grab() is None
    assert "stopped reading" in server.stderr and server.growth() < 150


def test_ten_thousand_connections_idle_or_in_mid_request(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 10_500:
        missing("`ulimit -H -n` is below 10,500")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_500), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        halves = {
            server.beanstalk_port: g.put(b"x" * MIB)[:30],
            server.gearman_port: g.request(7, b"x" * MIB)[:30],
        }
        watcher = server.beanstalk()
        for number in range(5000):
            for port, half in halves.items():
                stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(half * (number % 2))
            if number % 50 == 0:
                watcher.stats()  # so as not to outrun a short accept queue
        wait_until(lambda: watcher.stats()["current-connections"] == "5001")
        assert serves_others(server) and server.growth() < 60
    wait_until(lambda: watcher.stats()["current-connections"] == "2")
    assert watcher.stats()["total-jobs"] == "1"
