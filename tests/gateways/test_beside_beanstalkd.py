"""The same conversations go to beanstalkd and to pyqs, and the replies must agree."""

import random

import pytest

from tests.gateways.clients import Beanstalk, parse_stats, put

TUBES = [b"default", b"a", b"mail-2", b"x/y;z(1)", b"123"]
# Times, and what tells one process from another. `total-connections` counts the probe of beanstalkd's port.
VARYING = {
    *("age", "time-left", "pause-time-left", "uptime", "rusage-utime", "rusage-stime"),
    *("pid", "version", "id", "total-connections"),
}
MISTAKES = [
    *(b"", b"PUT 0 0 1 1", b"put", b"use", b"nonsense", b"stats ", b"stats-job", b"stats-tube", b"statsx"),
    *(b"reserve ", b"reserve-job", b"reserve-with-timeout", b"list-tubes x", b"peek-ready 1", b"peek"),
    *(b"use -a", b"use a:b", b"use  a", b"use a ", b"watch " + b"n" * 201, b"ignore ", b"use a\0b"),
    *(b"delete -1", b"delete +1", b"delete 1 ", b"delete x", b"delete 0", b"delete %d" % 2**64),
    *(b"peek  001", b"touch 1 2", b"bury 1", b"release 1 2", b"release 1 %d 0" % 2**32, b"kick-job 1x"),
    *(b"put 0 0 1", b"put -1 0 1 1", b"put %d 0 1 1" % 2**32, b"pause-tube a", b"pause-tube  default  0"),
    *(b"x" * 300, b"use " + b"y" * 500),
    put(b"z" * 201),
]


def random_command(rng, highest_id):
    tube, id = rng.choice(TUBES), rng.randint(max(1, highest_id - 8), highest_id + 1)
    priority, delay = rng.choice([0, 1, 1023, 1024, 2**32 - 1]), rng.choice([0, 0, 0, 1000, 2000])
    body = rng.randbytes(rng.choice([0, 1, 20, 200])) if rng.random() < 0.8 else b"a\r\nstats\r\n"
    weights = {
        put(body, priority, delay, rng.choice([500, 900])): 12,
        b"reserve-with-timeout 0": 10,
        b"release %d %d %d" % (id, priority, delay): 8,
        b"bury %d %d" % (id, priority): 8,
        b"delete %d" % id: 6,
        b"kick %d" % rng.randint(0, 3): 2,
        b"pause-tube %b %d" % (tube, rng.choice([0, 0, 1000])): 1,
        rng.choice(MISTAKES): 4,
        **{b"%b %b" % (verb, tube): 3 for verb in (b"use", b"watch", b"ignore", b"stats-tube")},
        **{b"%b %d" % (verb, id): 3 for verb in (b"reserve-job", b"touch", b"peek", b"kick-job", b"stats-job")},
        **dict.fromkeys([b"peek-ready", b"peek-delayed", b"peek-buried", b"stats", b"quit"], 1),
        **dict.fromkeys([b"list-tubes", b"list-tubes-watched", b"list-tube-used"], 1),
    }
    return rng.choices(list(weights), list(weights.values()))[0]


def comparable(command, reply):
    if not (command.startswith(b"stats") and reply.startswith(b"OK ")):
        return reply
    varying = VARYING if command == b"stats" else VARYING - {"id"}
    return [(key, None if key in varying else value.strip('"')) for key, value in parse_stats(reply).items()]


@pytest.mark.parametrize("seed", range(4))
def test_random_conversations_get_the_same_replies(seed, gateways, original, connect):
    ports = original("beanstalkd", "-z", 200), gateways("--no-journal", "--max-job-size", 200).beanstalk_port
    rng, highest_id, seen = random.Random(seed), 0, set()

    def connect_to_both():
        pair = [connect(Beanstalk, port) for port in ports]
        assert [client.ask(b"list-tube-used") for client in pair] == [b"USING default"] * 2
        return pair

    pairs = [connect_to_both() for _ in range(3)]
    for step in range(2500):
        number, command = rng.randrange(len(pairs)), random_command(rng, highest_id)
        theirs, ours = (client.ask(command) for client in pairs[number])
        assert comparable(command, ours) == comparable(command, theirs), (step, command)
        if command == b"quit":
            pairs[number] = connect_to_both()
        elif ours.startswith(b"INSERTED"):
            highest_id = int(ours.split()[1])
        seen.update(ours.split()[:1])
    assert seen >= {b"RESERVED", b"RELEASED", b"BURIED", b"TOUCHED", b"KICKED", b"DELETED", b"JOB_TOO_BIG"}


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(put(b"a") + b"reserve\r\nreserve\r\nlist-tube-used\r\n", id="blocked reserve"),
        pytest.param(put(b"a", ttr=0) + b"reserve\r\nreserve\r\nreserve-with-timeout 0\r\n", id="last second"),
        pytest.param(b"put 0 0 9 2\r\nabcd\r\n" + put(b"b") + b"put 0 0 9 5\r\nab", id="wrong lengths"),
        pytest.param(b"put 0 0 x 2\r\nab\r\n" + put(b""), id="malformed put"),
        pytest.param(put(b"x" * 65535) + put(b"x" * 65536) + b"peek 1\r\n", id="largest job"),
        pytest.param(b"use a\nuse b\r\nquit\r\n" + put(b"late"), id="bare LF and quit"),
    ],
)
def test_a_pipeline_and_a_half_close_get_the_same_replies(sent, gateways, original, connect):
    clients = connect(Beanstalk, original("beanstalkd")), gateways().beanstalk()
    for client in clients:
        client.sock.sendall(sent)
    theirs, ours = (client.leave() for client in clients)
    assert ours == theirs != b""
