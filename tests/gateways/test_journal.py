"""What was acknowledged is there after `kill -9` and a plain restart."""

import contextlib
import os
import re
import resource
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.gateways import clients as g
from tests.support import wait_until

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")


def crash(server):
    os.kill(server.pid, signal.SIGKILL)
    server.wait()


def test_beanstalk_jobs_come_back_with_their_ids_and_states(gateways):
    server = gateways()
    client = server.beanstalk()
    client.ask(b"use mail")
    for body in b"ready", b"reserved", b"buried last", b"buried first", b"released", b"kicked":
        client.ask(g.put(body, priority=7, ttr=50))
    client.ask(g.put(b"delayed \0\xff", delay=1000))
    client.ask(g.put(b"taken early", delay=1000))
    client.ask(g.put(b"deleted"))
    for id in 2, 3, 4, 5, 6, 8:
        client.ask(b"reserve-job %d" % id)
    for command in b"bury 4 1", b"bury 3 2", b"release 5 3 0", b"bury 6 4", b"kick-job 6", b"delete 9":
        assert client.ask(command) != b"NOT_FOUND"
    crash(server)

    client = gateways(after=server).beanstalk()
    jobs = [client.stats(b"stats-job %d" % id) for id in range(1, 9)]
    assert [(job["state"], int(job["pri"])) for job in jobs] == [
        *(("ready", 7), ("ready", 7), ("buried", 2), ("buried", 1)),
        *(("ready", 3), ("ready", 4), ("delayed", 0), ("ready", 0)),
    ]
    assert [jobs[5][key] for key in ("tube", "ttr", "buries", "kicks")] == ["mail", "50", "1", "1"]
    assert 900 < int(jobs[6]["time-left"]) < 1000
    client.ask(b"use mail")
    assert client.ask(b"peek-buried") == b"FOUND 4 12\r\nburied first"
    assert client.ask(b"peek-delayed") == b"FOUND 7 10\r\ndelayed \0\xff"
    assert (client.ask(b"peek 9"), client.ask(g.put(b"new"))) == (b"NOT_FOUND", b"INSERTED 10")


def test_gearman_background_jobs_come_back_with_their_handles(gateways):
    server = gateways()
    client, worker = server.gearman(), server.gearman()
    worker.send(g.CAN_DO, b"f")
    done, running = client.submit(b"f", b"done"), client.submit(b"f", b"running")
    worker.send(g.WORK_COMPLETE, worker.grab()[0], b"")
    assert worker.grab()[0] == running
    low = client.submit(b"f", b"low", g.SUBMIT_JOB_LOW_BG, unique=b"once")
    high = client.submit(b"f", b"high", g.SUBMIT_JOB_HIGH_BG)
    later = client.ask(g.SUBMIT_JOB_EPOCH, b"f", b"", b"%d" % (time.time() + 1000), b"later")[1]
    client.submit(b"f", b"foreground", g.SUBMIT_JOB)
    crash(server)

    client = gateways(after=server).gearman()
    assert [client.ask(g.GET_STATUS, handle)[1].split(b"\0")[1] for handle in (done, later)] == [b"0", b"1"]
    assert client.submit(b"f", b"twin", unique=b"once") == low
    client.send(g.CAN_DO, b"f")
    assert list(iter(client.grab, None)) == [
        (high, b"f", b"high"),
        (running, b"f", b"running"),
        (low, b"f", b"low"),
    ]


@pytest.mark.parametrize("flags", [(), ("--fsync", 500)], ids=["default", "relaxed"])
def test_a_crash_under_load_loses_no_acknowledged_job(gateways, flags):
    server, ids, handles = gateways(*flags), {}, {}

    def produce(client, name):
        with contextlib.suppress(OSError, struct.error, IndexError):  # how a reply breaks off
            for number in range(100_000):
                body = b"%d.%d" % (name, number)
                if isinstance(client, g.Gearman):
                    handles[client.submit(b"f", body)] = body
                else:
                    ids[int(client.ask(g.put(body)).split()[1])] = body

    with ThreadPoolExecutor(8) as pool:
        producers = pool.map(produce, [server.beanstalk(), *(server.gearman() for _ in range(3))], range(4))
        more = pool.map(produce, [server.beanstalk() for _ in range(3)], range(4, 7))
        wait_until(lambda: len(ids) > 300 and len(handles) > 300)
        crash(server)
        list(producers), list(more)

    server = gateways(after=server)
    client, worker = server.beanstalk(), server.gearman()
    assert {id: client.ask(b"peek %d" % id).partition(b"\r\n")[2] for id in ids} == ids
    worker.send(g.CAN_DO, b"f")
    assert {handle: body for handle, _, body in iter(worker.grab, None)}.items() >= handles.items()


@linux_only
def test_a_reply_follows_the_sync_and_waiting_producers_share_one(gateways, program, tmp_path):
    server, trace = gateways(), tmp_path / "trace"
    clients = [server.beanstalk() for _ in range(8)]
    for client in clients:
        client.ask(b"use a")
    strace = program("strace", "-f", "-p", server.pid, "-e", "trace=fsync,fdatasync,sendto", "-o", trace)
    if "attached" not in strace.stderr.readline():
        pytest.skip("this system does not let strace attach")
    wait_until(lambda: clients[0].ask(b"use a") and "USING" in trace.read_text())
    process = psutil.Process(server.pid)
    process.suspend()
    wait_until(lambda: "stopped by SIGSTOP" in trace.read_text())
    for client in clients:
        client.sock.sendall(g.put(b"x"))
    process.resume()
    assert all(client.reply().startswith(b"INSERTED") for client in clients)
    wait_until(lambda: trace.read_text().count("INSERTED") == 8)
    events = re.findall(r"sync(?=\()|INSERTED", trace.read_text())
    assert events[0] == "sync" and events[-1] == "INSERTED" and events.count("sync") <= 3


def test_with_no_journal_nothing_is_kept(gateways):
    server = gateways("--no-journal")
    assert server.beanstalk().ask(g.put(b"x")) == b"INSERTED 1"
    crash(server)
    assert gateways(after=server).beanstalk().ask(b"peek 1") == b"NOT_FOUND"


def test_the_default_journal_belongs_to_the_address_and_a_named_one_to_its_folder(gateways, tmp_path):
    first, second = gateways(), gateways()
    first.beanstalk().ask(g.put(b"x"))
    crash(first), crash(second)
    assert gateways(after=second).beanstalk().ask(b"peek 1") == b"NOT_FOUND"
    named = gateways("--journal", tmp_path / "jobs")
    named.beanstalk().ask(g.put(b"y"))
    crash(named)
    assert gateways("--journal", tmp_path / "jobs", after=first).beanstalk().ask(b"peek 1") == b"FOUND 1 1\r\ny"


def test_the_journal_shrinks_as_jobs_end(gateways, tmp_path):
    def megabytes():
        return sum(path.stat().st_size for path in (tmp_path / "jobs").glob("beanstalk*")) / 1e6

    client = gateways("--journal", tmp_path / "jobs").beanstalk()
    for _ in range(500):
        client.ask(g.put(b"x" * 60_000))
    assert megabytes() > 30
    for id in range(1, 501):
        client.ask(b"delete %d" % id)
    wait_until(lambda: megabytes() < 0.1)


@linux_only
def test_on_a_full_disk_no_job_is_acknowledged_until_there_is_room(gateways):
    server = gateways()
    process, client, kept = psutil.Process(server.pid), server.beanstalk(), []
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    while reply := client.ask(g.put(b"x" * 60_000)):
        kept.append(reply.split()[1])
    client = server.beanstalk()
    assert client.ask(g.put(b"x")) == b"OUT_OF_MEMORY"
    assert client.ask(b"reserve").startswith(b"RESERVED 1 ")
    assert "cannot write the journal" in server.stderr
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    kept.append(wait_until(lambda: client.ask(g.put(b"x")).split()[1:])[0])
    crash(server)
    client = gateways(after=server).beanstalk()
    assert len(kept) > 2 and all(client.ask(b"peek " + id).startswith(b"FOUND") for id in kept)
