"""A run on real processes under a seeded rain of faults. `python -m tests.chaos FAULTS SEED` makes a long one."""

import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from pyqs.wire.address import Address
from tests.proxy import Proxy
from tests.support import Program, is_alive, wait_until

DEFINITION = """
import itertools, os, random, time, pyqs

def work(n):
    time.sleep(random.Random(n).choice([0] * 30 + [0.002] * 8 + [0.03, 0.1]))
    return n, n * n, os.urandom(8).hex()

@pyqs.define_server
def main(server, args):
    def tasks():
        for n in itertools.count():
            if n % 100 == 0 and os.path.exists("last") and n >= int(open("last").read()):
                break
            yield pyqs.Task(
                work, args=[n],
                hook=lambda server, result, n=n: print(n, *result),
                on_error=lambda server, error, n=n: print(n, type(error).__name__),
            )
        print("total", n)

    server.add_task_generator(tasks())
"""
GRACE = 1


class Chaos:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        (folder / "job.py").write_text(DEFINITION)
        self.numbers = itertools.count()
        self.servers, self.seen, self.stopped = [], set(), []
        self.port = 0
        self.start_server()
        self.proxy = Proxy(self.port)
        self.nodes = [self.start_node() for _ in range(2)]
        self.faults = Counter()

    def start(self, name, *arguments):
        return Program(self.folder, next(self.numbers), name, arguments)

    def start_server(self):
        uri = self.folder / "uri"
        uri.unlink(missing_ok=True)
        flags = ["--resume", "--grace", GRACE, "-p", self.port, "--uri-file", uri]
        self.servers.append(server := self.start("pyqs-server", "job.py", *flags))
        wait_until(lambda: uri.exists() or server.status is not None, 60)
        assert server.status is None, server.stderr
        self.port = Address.parse(uri.read_text()).port

    def start_node(self):
        return self.start("pyqs-node", f":{self.proxy.port}", "-P", 2)

    def below(self, node):
        """The node's forker, and then its workers."""
        with contextlib.suppress(psutil.Error):
            self.seen.update(family := node.family())
            return family[1:]
        return []

    def signal(self, pids, number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop_for_a_while(self, pids):
        self.signal(pids, signal.SIGSTOP)
        self.stopped.append((self.a_while(), lambda: self.signal(pids, signal.SIGCONT)))

    def a_while(self):
        return time.monotonic() + self.random.choice([0.05, 0.2, 0.4, 2 * GRACE])

    def strike(self):
        faults = {"kill worker": 6, "stop worker": 3, "kill forker": 1, "kill node": 2, "stop node": 2}
        faults |= {"cut links": 4, "freeze links": 1, "stop server": 1, "kill server": 0.6}
        (fault,) = self.random.choices(list(faults), list(faults.values()))
        index = self.random.randrange(len(self.nodes))
        node, server = self.nodes[index], self.servers[-1]
        below = self.below(node)
        worker = self.random.sample(below[1:], min(1, len(below[1:])))
        if not worker and fault.endswith(("worker", "forker")):
            return
        self.faults[fault] += 1
        match fault:
            case "kill worker" | "kill forker":
                self.signal(worker if fault == "kill worker" else below[:1], signal.SIGKILL)
            case "stop worker" | "stop node" | "stop server":
                self.stop_for_a_while({"worker": worker, "node": [node.pid, *below], "server": [server.pid]}[fault[5:]])
            case "kill node":
                assert node.status is None, node.stderr
                node.process.kill()
                node.wait()
                self.nodes[index] = self.start_node()
            case "cut links":
                self.proxy.cut()
            case "freeze links":
                self.proxy.freeze()
                self.stopped.append((self.a_while(), self.proxy.thaw))
            case "kill server":
                assert server.status is None, server.stderr
                server.process.kill()
                server.wait()
                self.start_server()

    def release(self, now):
        for due in [each for each in self.stopped if each[0] <= now]:
            self.stopped.remove(due)
            due[1]()

    def run(self, count):
        try:
            while self.faults.total() < count:
                time.sleep(self.random.uniform(0, 0.3))  # the faults' schedule, not a wait for anything
                self.release(time.monotonic())
                self.strike()
            self.release(float("inf"))
            reached = max((n for server in self.servers for n, _ in outcomes(server)), default=0)
            (self.folder / "draft").write_text(str(reached + 200))
            (self.folder / "draft").rename(self.folder / "last")
            self.servers[-1].succeed(120)
        finally:
            self.release(float("inf"))
            for program in [self.servers[-1], *self.nodes]:
                self.below(program)
                program.process.kill()
                program.wait()
            self.proxy.close()
        wait_until(lambda: not any(map(is_alive, self.seen)), what="every process to end")
        return self.check()

    def check(self):
        last = self.servers[-1]
        total = int(last.stdout.partition("total ")[2].split()[0])
        final = dict(outcomes(last))
        assert sorted(n for n, _ in outcomes(last)) == list(range(total)), "an outcome is lost or doubled"
        for server in self.servers:
            delivered = outcomes(server)
            assert len(delivered) == len(dict(delivered)), "an outcome was delivered twice"
            for n, words in delivered:
                if words != ["WorkerCrashed"]:  # which is right for a task whose worker was killed three times
                    assert words[:2] == [str(n), str(n * n)], "a task got another's result"
                    assert final[n] == words, "a result that a hook had seen was computed again"
        for log in self.folder.glob(".*.err"):
            assert "Traceback" not in log.read_text(), log.read_text()
        return total


def outcomes(server):
    lines = [line.split() for line in server.stdout.split("\n")[:-1]]
    return [(int(words[0]), words[1:]) for words in lines if words[0].isdigit()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PYQS_HOME"] = scratch
        chaos = Chaos(Path(scratch), seed=int(sys.argv[2]))
        tasks = chaos.run(int(sys.argv[1]))
        print(f"{tasks:,} tasks, each with one outcome, through {chaos.faults.total():,} faults: {dict(chaos.faults)}")
