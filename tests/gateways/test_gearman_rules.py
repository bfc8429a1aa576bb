"""What depends on time, and where pyqs departs from gearmand 1.1.20 on purpose."""

import time

import pytest

from tests.gateways import clients as g
from tests.gateways.bench import MAX_JOB_SIZE, Bench


@pytest.fixture
def bench():
    return Bench()


def submit(peer, data, kind=g.SUBMIT_JOB, function=b"f", unique=b""):
    [(answer, handle)] = peer.packets(kind, function, unique, data)
    assert answer == g.JOB_CREATED
    return handle


def worker_for(bench, *functions):
    worker = bench.gearman()
    for function in functions:
        worker.packets(g.CAN_DO, function)
    return worker


def grab(worker):
    [(kind, payload)] = worker.packets(g.GRAB_JOB)
    return payload.split(b"\0", 2)[2] if kind == g.JOB_ASSIGN else None


def test_priority_counts_across_functions_which_take_turns_within_a_level(bench):
    client, worker = bench.gearman(), worker_for(bench, b"a", b"b")
    for name in b"a1", b"a2", b"b1", b"b2":
        submit(client, name, function=name[:1])
    submit(client, b"low", g.SUBMIT_JOB_LOW, b"a")
    submit(client, b"high", g.SUBMIT_JOB_HIGH, b"b")
    assert [grab(worker) for _ in range(7)] == [b"high", b"a1", b"b1", b"a2", b"b2", b"low", None]


def test_an_epoch_job_wakes_a_sleeper_when_due_and_holds_up_no_other(bench):
    client, worker = bench.gearman(), worker_for(bench, b"f")
    client.packets(g.SUBMIT_JOB_EPOCH, b"f", b"", b"%d" % (time.time() + 100), b"later")
    submit(client, b"now")
    assert (grab(worker), grab(worker), worker.packets(g.PRE_SLEEP)) == (b"now", None, [])
    assert client.say(b"status\n") == b"f\t2\t1\t1\n.\n"
    bench.wait(90)
    assert worker.packets() == []
    bench.wait(20)
    assert (worker.packets(), grab(worker)) == ([(g.NOOP, b"")], b"later")


def test_a_timeout_is_in_milliseconds_and_requeues_the_job(bench):
    client, slow, other = bench.gearman(), bench.gearman(), worker_for(bench, b"f")
    slow.packets(g.CAN_DO_TIMEOUT, b"f", b"5")
    handle = submit(client, b"x")
    grab(slow)
    other.packets(g.PRE_SLEEP)
    bench.wait(0.9)
    assert other.packets() == []
    bench.wait(0.2)
    assert (other.packets(), grab(other)) == ([(g.NOOP, b"")], b"x")
    assert slow.packets(g.WORK_COMPLETE, handle, b"late")[0][1].startswith(b"JOB_NOT_FOUND")
    other.packets(g.WORK_COMPLETE, handle, b"done")
    assert client.packets() == [(g.WORK_COMPLETE, handle + b"\0done")]


def test_past_the_retry_limit_a_background_job_is_buried_and_can_be_retried():
    bench = Bench(job_retries=2)
    handle = submit(client := bench.gearman(), b"poison", g.SUBMIT_JOB_BG)
    worker, *victims = (worker_for(bench, b"f") for _ in range(3))
    for victim in victims:
        assert grab(victim) == b"poison"
        victim.session.close()
    assert grab(worker) is None
    assert client.packets(g.GET_STATUS, handle) == [(g.STATUS_RES, b"\0".join([handle, *[b"0"] * 4]))]
    assert "2 times" in bench.functions.burials[1].reason
    bench.functions.retry(bench.functions.jobs.get(1))
    assert grab(worker) == b"poison"


def test_a_foreground_job_leaves_with_its_last_client_unless_a_background_submit_shares_it(bench):
    first, second, worker = bench.gearman(), bench.gearman(), worker_for(bench, b"f")
    submit(first, b"unwanted", unique=b"a")
    assert submit(first, b"shared", unique=b"b") == submit(second, b"", g.SUBMIT_JOB_BG, unique=b"b")
    first.session.close()
    submit(second, b"wanted again", unique=b"a")
    assert [grab(worker) for _ in range(3)] == [b"shared", b"wanted again", None]


def test_a_job_that_has_ended_leaves_nothing_in_its_function(bench):
    broker, client = bench.functions, bench.gearman()
    submit(client, b"foreground", unique=b"a")
    function = broker.queues[b"f"]
    broker.submit(function, b"b", b"background", 0, None, b"reducer")
    assert [(job.background, job.reducer) for job in broker.jobs] == [(False, b""), (True, b"reducer")]
    for job in list(broker.jobs):
        broker.cancel(job)
    assert not (function.foreground or function.reducers or function.uniques or function.clients)


def test_a_unique_of_64_bytes_is_kept_whole(bench):
    handle = submit(bench.gearman(), b"x", unique=b"u" * 64)
    assignment = b"\0".join([handle, b"f", b"u" * 64, b"x"])
    assert worker_for(bench, b"f").packets(g.GRAB_JOB_UNIQ) == [(g.JOB_ASSIGN_UNIQ, assignment)]


def test_cancelling_fails_a_job_for_its_client_and_spares_its_worker_an_error(bench):
    client, admin, worker = bench.gearman(), bench.gearman(), worker_for(bench, b"f")
    running, queued = submit(client, b"1"), submit(client, b"2")
    grab(worker)
    assert admin.say(b"cancel job %b\ncancel job %b\n" % (running, queued)) == b"OK\r\n" * 2
    assert worker.packets(g.WORK_COMPLETE, running, b"done") == []
    assert client.packets() == [(g.WORK_FAIL, running), (g.WORK_FAIL, queued)]
    assert grab(worker) is None


@pytest.mark.parametrize("size", [MAX_JOB_SIZE + 1, 100_000])
def test_an_oversized_job_is_refused_and_the_stream_stays_in_step(bench, size):
    client = bench.gearman()
    [(kind, text)] = client.packets(g.SUBMIT_JOB, b"f", b"", b"x" * size)
    assert (kind, text) == (g.ERROR, b"ARGUMENT_TOO_LARGE\0Data larger than 100 bytes")
    submit(client, b"x" * MAX_JOB_SIZE)


def test_an_oversized_result_fails_its_job(bench):
    client, worker = bench.gearman(), worker_for(bench, b"f")
    handle = submit(client, b"x")
    grab(worker)
    assert worker.packets(g.WORK_COMPLETE, handle, b"x" * 100_000)[0][0] == g.ERROR
    assert (client.packets(), grab(worker)) == ([(g.WORK_FAIL, handle)], None)


def test_a_name_cannot_forge_rows_or_end_a_listing(bench):
    client = bench.gearman()
    submit(client, b"x", function=b"a\n.\nb", unique=b".")
    assert client.say(b"status\nshow unique jobs\n") == b"a\\n.\\nb\t1\t0\t0\n.\n\\.\n.\n"


def test_a_function_with_jobs_cannot_be_dropped(bench):
    submit(client := bench.gearman(), b"x", g.SUBMIT_JOB_BG)
    assert client.say(b"drop function f\n").startswith(b"ERR")


@pytest.mark.parametrize("header", [b"\0XYZ\0\0\0\1", b"\0REQ\0\0\0\0", b"\0REQ\0\0\0\x2b"])
def test_a_senseless_header_closes_the_connection(bench, header):
    client = bench.gearman()
    assert (client.say(header + b"\0\0\0\0"), client.hung_up) == (b"", True)
