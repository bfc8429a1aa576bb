"""The same conversations go to gearmand and to pyqs, and the packets must agree.

They keep clear of the differences that docs/gateways.md lists: each worker has one function, no
client leaves, and no job is for the future, since gearmand 1.1.20 can lose the jobs beside such a one.
"""

import random
import re

import pytest

from tests.gateways import clients as g

FUNCTIONS = [b"resize", b"mail"]
FOREGROUND = [g.SUBMIT_JOB, g.SUBMIT_JOB_HIGH, g.SUBMIT_JOB_LOW]
BACKGROUND = [g.SUBMIT_JOB_BG, g.SUBMIT_JOB_HIGH_BG, g.SUBMIT_JOB_LOW_BG]
ASSIGNMENTS = g.JOB_ASSIGN, g.JOB_ASSIGN_UNIQ, g.JOB_ASSIGN_ALL
HANDLE = re.compile(rb"H:[^\0\t:]*:\d+")


class Conversation:
    """Two clients and three workers on one server. Handles are numbered in the order in which they appear."""

    def __init__(self, connect, port):
        self._connect = lambda: connect(g.Gearman, port)
        self.handles = []
        self.peers = [self._connect() for _ in range(5)]

    def hear(self, first):
        """What each connection was sent, once `first` has been served."""
        heard = {number: self.peers[number].pending() for number in dict.fromkeys([first, *range(5)])}
        return {
            number: [(kind, self.neutral(kind, payload)) for kind, payload in packets]
            for number, packets in heard.items()
        }

    def neutral(self, kind, payload):
        if kind == g.JOB_CREATED and payload not in self.handles:
            self.handles.append(payload)
        payload = HANDLE.sub(lambda match: b"#%d" % self.handles.index(match[0]), payload)
        return payload.removesuffix(b"\0") if kind == g.WORK_FAIL else payload

    def send(self, number, kind, *arguments):
        self.peers[number].send(kind, *(self.handles[a] if isinstance(a, int) else a for a in arguments))
        return self.hear(number)

    def reconnect(self, number):
        self.peers[number].leave()
        self.peers[number] = self._connect()
        return self.hear(number)

    def rows(self, line):
        # gearmand does not store a foreground job that a background submit has joined, and pyqs does.
        rows = (row.rpartition(b"\t")[0] if line == b"show jobs" else row for row in self.peers[0].rows(line))
        return sorted(self.neutral(None, row) for row in rows)

    def command(self, line):
        return self.peers[0].command(line)


def client_request(rng, jobs):
    function, data = rng.choice(FUNCTIONS), rng.choice([b"", b"one", b"two\0\r\n", rng.randbytes(30)])
    unique = rng.choice([b"", b"", b"", b"-", b"%b-%d" % (function, rng.randrange(4))])
    return rng.choice(
        [
            (rng.choice(FOREGROUND), function, unique, data),
            (rng.choice(BACKGROUND), function, unique, data),
            (rng.choice([g.SUBMIT_REDUCE_JOB, g.SUBMIT_REDUCE_JOB_BG]), function, unique, b"sum", b"", data),
            (g.SUBMIT_JOB_EPOCH, function, b"", b"1", data),
            (g.GET_STATUS, rng.randrange(max(0, jobs - 10), jobs) if jobs else b"nothing"),
            (g.GET_STATUS_UNIQUE, b"%b-%d" % (function, rng.randrange(4))),
            (g.ECHO_REQ, data),
            (g.OPTION_REQ, b"colours"),
            (g.SUBMIT_JOB, function, b"u" * 65, data),
            (24,),
        ]
    )


def worker_request(rng, held):
    if not held or rng.random() < 0.2:
        return (rng.choice([g.GRAB_JOB, g.GRAB_JOB_UNIQ, g.GRAB_JOB_ALL, g.PRE_SLEEP]),)
    job, data = rng.choice(held), rng.choice([b"", b"out\0put"])
    return rng.choice(
        [
            *[(g.WORK_COMPLETE, job, data)] * 3,
            (g.WORK_FAIL, job),
            (g.WORK_EXCEPTION, job, data),
            (g.WORK_DATA, job, data),
            (g.WORK_WARNING, job, data),
            (g.WORK_STATUS, job, b"%d" % rng.randrange(10), b"10"),
            (rng.choice([g.WORK_COMPLETE, g.WORK_DATA, g.WORK_WARNING, g.WORK_EXCEPTION]), b"other", data),
        ]
    )


@pytest.mark.parametrize("seed, retries", [(0, 0), (1, 0), (2, 2)])
def test_random_conversations_get_the_same_packets(seed, retries, gateways, original, connect):
    ports = original("gearmand", "-j", retries), gateways("--job-retries", retries).gearman_port
    theirs, ours = (Conversation(connect, port) for port in ports)
    rng, held, asleep, seen = random.Random(seed), {2: [], 3: [], 4: []}, set(), set()

    def both(method, *arguments):
        expected = getattr(theirs, method)(*arguments)
        assert getattr(ours, method)(*arguments) == expected, arguments
        return expected

    both("send", 0, g.OPTION_REQ, b"Exceptions")
    for number in held:
        both("send", number, g.CAN_DO, FUNCTIONS[number % 2])
    for _ in range(1200):
        number, luck = rng.randrange(5), rng.random()
        if luck < 0.05:
            both("rows", rng.choice([b"status", b"prioritystatus", b"show jobs"]))
        elif luck < 0.06:
            both(
                "command",
                b"maxqueue %b %b" % (rng.choice(FUNCTIONS), rng.choice([b"0", b"0", b"3", b"9 2 1"])),
            )
        elif number not in held:
            heard = both("send", number, *client_request(rng, len(ours.handles)))
        elif luck < 0.15 and len(held[number]) == 1 and number not in asleep:
            held[number].clear()
            if luck < 0.1:
                both("reconnect", number)
            else:
                both("send", number, *rng.choice([(g.RESET_ABILITIES,), (g.CANT_DO, FUNCTIONS[number % 2])]))
            both("send", number, g.CAN_DO, FUNCTIONS[number % 2])
        else:
            kind, *arguments = (g.GRAB_JOB,) if number in asleep else worker_request(rng, held[number])
            (asleep.add if kind == g.PRE_SLEEP else asleep.discard)(number)
            heard = both("send", number, kind, *arguments)
            if kind in (g.WORK_COMPLETE, g.WORK_FAIL, g.WORK_EXCEPTION) and arguments[0] in held[number]:
                held[number].remove(arguments[0])
            held[number] += [int(data[1:].split(b"\0")[0]) for k, data in heard[number] if k in ASSIGNMENTS]
            seen.update(kind for packets in heard.values() for kind, _ in packets)
    assert seen >= {*ASSIGNMENTS, g.NOOP, g.WORK_COMPLETE, g.WORK_FAIL, g.WORK_EXCEPTION, g.WORK_STATUS}


def test_text_commands_get_the_same_replies(gateways, original, connect):
    theirs, ours = connect(g.Gearman, original("gearmand")), gateways().gearman()
    for line in (
        *(
            b"create function f",
            b"CREATE FUNCTION g",
            b"drop function g",
            b"drop function g",
            b"maxqueue f 1",
        ),
        *(b"maxqueue unknown 1", b"maxqueue", b"create", b"create function", b"drop", b"drop x y"),
        *(b"cancel job H:x:1", b"show nothing", b"shutdown", b"nonsense at all"),
    ):
        assert ours.command(line) == theirs.command(line), line
    for client in theirs, ours:
        client.send(g.SET_CLIENT_ID, b"me")
        client.send(g.CAN_DO, b"f")
        client.submit(b"f", b"data", unique=b"only")
    assert ours.command(b"drop function f") == theirs.command(b"drop function f")
    assert ours.rows(b"show unique jobs") == theirs.rows(b"show unique jobs") == [b"only"]
    for client in theirs, ours:
        assert [b"127.0.0.1", b"me", b":", b"f"] in [row.split()[1:] for row in client.rows(b"workers")]
