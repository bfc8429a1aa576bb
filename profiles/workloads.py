"""Work that nothing was tuned for. Each workload is a list of (function, args, kwargs, options, expected).

This is also the definition file that runs one through hooks: pyqs-server profiles/workloads.py -- NAME
"""

import random
import time

import pyqs

FAILS = "fails"


def echo(value):
    return value


def scale(value, *, by, offset):
    return value * by + offset


def refuse(value):
    raise ValueError(value)


def nap(seconds):
    time.sleep(seconds)
    return seconds


class Model:
    def __init__(self):
        self.weights = [0.5] * 8

    def predict(self, value):
        return value + len(self.weights)


def adder(amount):
    return lambda value: value + amount


def plain(function, values, expected=echo):
    return [(function, (value,), {}, {}, expected(value)) for value in values]


def payloads(size, count):
    return plain(echo, (random.randbytes(size) for _ in range(count)))


def heavy_tail():
    rng = random.Random(3)
    return plain(nap, (min(0.0002 * rng.paretovariate(1.1), 0.2) for _ in range(2000)))


WORKLOADS = {
    "empty": lambda: plain(echo, range(20_000)),
    "closure": lambda: plain(adder(1), range(10_000), lambda n: n + 1),
    "bound method": lambda: plain(Model().predict, range(10_000), lambda n: n + 8),
    "keywords": lambda: [(scale, (n,), {"by": 2, "offset": 1}, {}, 2 * n + 1) for n in range(20_000)],
    "dicts": lambda: plain(echo, ({"id": n, "tags": ["a", "b"]} for n in range(20_000))),
    "1 kB": lambda: payloads(1000, 20_000),
    "30 kB": lambda: payloads(30_000, 5000),
    "100 kB": lambda: payloads(100_000, 2000),
    "1 MB": lambda: payloads(1_000_000, 300),
    "all fail": lambda: plain(refuse, range(5000), lambda n: FAILS),
    "1,000 priorities": lambda: [(echo, (n,), {}, {"priority": n * 7919 % 1000}, n) for n in range(20_000)],
    "50 groups": lambda: [(echo, (n,), {}, {"group": GROUPS[n % 50]}, n) for n in range(20_000)],
    "heavy tail": heavy_tail,
}
GROUPS = [f"group{number}" for number in range(50)]


@pyqs.option_parser
def options(parser):
    parser.add_argument("name", choices=WORKLOADS)


@pyqs.define_server
def main(server, args):
    """Prints the tasks a second, counted from the end of a first task, which waits for the node."""
    calls, results = WORKLOADS[args.name](), {}

    def tasks():
        yield pyqs.Task(echo, args=[0])
        yield pyqs.WAIT
        started = time.perf_counter()
        for index, (function, args, kwargs, options, _) in enumerate(calls):
            yield pyqs.Task(
                function,
                args=args,
                kwargs=kwargs,
                hook=lambda server, result, index=index: results.update({index: result}),
                on_error=lambda server, error, index=index: results.update({index: FAILS}),
                **options,
            )
        yield pyqs.WAIT
        rate = len(calls) / (time.perf_counter() - started)
        assert [results[index] for index in range(len(calls))] == [call[4] for call in calls]
        print(rate)

    server.add_task_generator(tasks())
