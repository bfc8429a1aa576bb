"""Mangled conversations. PYQS_FUZZ_ROUNDS asks for a longer run."""

import os
import random

import pytest

from pyqs.gateways.beanstalk import codec as beanstalk
from pyqs.gateways.gearman import codec as gearman
from pyqs.space.queue import BURIED, GONE, LEASED
from tests.gateways import clients as g
from tests.gateways.bench import MAX_JOB_SIZE, Bench

ROUNDS = int(os.environ.get("PYQS_FUZZ_ROUNDS", 150))


def beanstalk_request(rng, _bench):
    name, limits = rng.choice([*beanstalk.ARGUMENTS.items()][:-1])
    if name == "put" or rng.random() < 0.2:
        body = rng.randbytes(rng.choice([0, 5, MAX_JOB_SIZE + 1]))
        return g.put(body, rng.choice([0, 2000]), rng.randrange(2), rng.randrange(4))
    words = [b"%d" % rng.randrange(8) if limit else rng.choice([b"default", b"a", b"b"]) for limit in limits]
    return b" ".join([name.encode(), *words]) + b"\r\n"


def gearman_request(rng, bench):
    handle = bench.functions.handle_prefix + b"%d" % rng.randrange(bench.functions.last_id + 1)
    function, unique = rng.choice([b"a", b"b"]), rng.choice([b"", b"-", b"u"])
    data = rng.choice([b"", b"x", b"1500", b"9" * 30, b"x" * 5000])
    command = rng.choice([b"status", b"workers", b"show jobs", b"drop function a", b"cancel job " + handle])
    return rng.choice(
        [
            g.request(rng.choice([g.SUBMIT_JOB, g.SUBMIT_JOB_BG, g.SUBMIT_JOB_HIGH]), function, unique, data),
            g.request(rng.choice([g.CAN_DO, g.CAN_DO, g.CANT_DO]), function),
            g.request(g.CAN_DO_TIMEOUT, function, data),
            g.request(rng.choice([g.GRAB_JOB, g.GRAB_JOB_ALL, g.PRE_SLEEP])),
            g.request(rng.choice([g.WORK_COMPLETE, g.WORK_FAIL, g.WORK_STATUS, g.WORK_DATA]), handle, data),
            g.request(rng.randint(1, 42), *rng.choices([function, handle, data], k=rng.randrange(6))),
            command + b"\n",
        ]
    )


def mangle(rng, data):
    if rng.random() < 0.9:
        return data
    start = rng.randrange(len(data))
    junk = rng.choice([b"", b"\0", b"\r", b"\n", b" ", b"-", b"9" * 25, b"x" * 9000, rng.randbytes(4)])
    return data[:start] + junk + data[start + rng.randrange(3) :]


@pytest.mark.parametrize("codec, make", [(beanstalk, beanstalk_request), (gearman, gearman_request)])
def test_a_parser_holds_little_and_does_not_care_where_its_input_is_cut(codec, make):
    def parse(pieces):
        parser = codec.Parser(MAX_JOB_SIZE)
        for piece in pieces:
            parser.unread += piece
            for request in iter(parser.next, None):
                yield request
                if request == gearman.Fault(None):
                    return
            assert len(parser.unread) <= gearman.LONGEST_LINE

    for seed in range(ROUNDS):
        rng = random.Random(seed)
        data = b"".join(mangle(rng, make(rng, Bench())) for _ in range(30))
        size = rng.choice([1, 2, 7, 224, 1000]) if len(data) < 8000 else rng.randint(50, 300)
        pieces = [data[start : start + size] for start in range(0, len(data), size)]
        assert list(parse(pieces)) == list(parse([data])), seed


def meddle(rng, broker):
    """What handlers and `pyqs-manage` do."""
    if not (jobs := list(broker.jobs)):
        return
    job = rng.choice(jobs)
    if job.state is BURIED:
        rng.choice([broker.retry, broker.cancel])(job)
    elif rng.random() < 0.3:
        broker.cancel(job)
    elif rng.random() < 0.3:
        broker.set_paused(job.queue, not job.queue.paused)
    elif job is job.queue.first():
        broker.lend(job)
        broker.fail(job, "summary", "traceback")


def check_books(bench):
    for broker in bench.tubes, bench.functions:
        assert sum(map(len, broker.queues.values())) == len(list(broker.jobs))
        assert set(broker.burials) == {job.id for job in broker.jobs if job.state is BURIED}
    for tube in bench.tubes.queues.values():
        assert tube.urgent == sum(priority < 1024 for priority, _ in tube.ready)
        assert tube.paused or not (tube.ready and tube.waiting)
    for function in bench.functions.queues.values():
        assert sum(function.totals) == len(function) - len(function.buried)
        assert all(job.state not in (BURIED, GONE) for job in (*function.clients, *function.losses))
        assert len(function.running) == function.leased
        assert all(bench.functions.jobs.get(job.id) is job for job in function.uniques.values())


@pytest.mark.parametrize("protocol, make", [("beanstalk", beanstalk_request), ("gearman", gearman_request)])
def test_no_conversation_upsets_the_books(protocol, make):
    for seed in range(ROUNDS):
        rng, bench = random.Random(seed), Bench(job_retries=seed % 3)
        broker = bench.tubes if protocol == "beanstalk" else bench.functions
        peers = [getattr(bench, protocol)() for _ in range(3)]
        for _ in range(200):
            number, luck = rng.randrange(len(peers)), rng.random()
            if luck < 0.04 or peers[number].hung_up:
                peers[number].session.close()
                peers[number] = getattr(bench, protocol)()
            elif luck < 0.1:
                bench.wait(rng.random() * 2)
            elif luck < 0.14:
                meddle(rng, broker)
            else:
                peers[number].say(mangle(rng, make(rng, bench)))
            check_books(bench)
        for peer in peers:
            peer.session.close()
        assert not any(job.state is LEASED for job in broker.jobs), seed
        for job in list(broker.jobs):
            broker.cancel(job)
        assert all(tube.paused for tube in bench.tubes.queues.values() if tube.label != b"default"), seed
