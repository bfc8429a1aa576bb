"""Many workers, many tasks, a long imap and many tuples: python profiles/scale.py [workers|queue|imap|tuples ...]"""

import contextlib
import marshal
import pickle
import resource
import selectors
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import check, server, timed, use_scratch_home
from Pyro5 import protocol

import pyqs
from pyqs.wire import sockets
from pyqs.wire.address import Address
from pyqs.wire.remote_link import RemoteLink

ENDLESS = """
import itertools, pyqs

@pyqs.define_server
def main(server, args):
    server.add_task_generator(pyqs.Task(abs, args=(n,)) for n in itertools.count())
"""
BACKLOG = """
import time, psutil, pyqs

@pyqs.define_server
def main(server, args):
    count, marks, total = 5_000_000, [], [0, 0]

    def keep(server, result):
        total[0] += result
        total[1] += 1
        if total[1] % 1_000_000 == 1 or total[1] == count:
            marks.append(time.perf_counter())

    def rates():
        found = [f"{1e6 / (b - a):,.0f}" for a, b in zip(marks, marks[1:])]
        marks.clear()
        return ", ".join(found)

    before = psutil.Process().memory_info().rss
    for n in range(count):
        if n % 1_000_000 == 0:
            marks.append(time.perf_counter())
        server.queue.add(pyqs.Task(abs, args=(n,), hook=keep))
    server.space.read_all(())  # answered once the server has them all
    marks.append(time.perf_counter())
    payload = len(__import__("pickle").dumps((abs, (count,), None), 5))
    print(f"{(psutil.Process().memory_info().rss - before) / count - payload:.0f} bytes a task beyond its pickle")
    print("queued a second, by the million:", rates())

    def finish(server):
        assert total[0] == sum(range(count))
        print("finished a second, by the million:", rates())

    server.add_hook("finish", finish)
"""
RESULT = pickle.dumps(0)


class Crowd:
    """Pretend workers on real TLS connections, which answer every task at once without running it."""

    def __init__(self, uri, count, want):
        self.address, self.want = Address.parse(uri), want
        self.nodes, self.workers = [], []
        for first in range(0, count, 100):
            link, cpus = RemoteLink(self.address, None, 60), min(100, count - first)
            link.open(wait=True)
            link.ask("join", {"id": f"node-{first}", "host": "crowd", "cpus": cpus})
            self.nodes.append(link)
            self.workers += [{"name": (f"node-{first}", n), "received": 0, "done": []} for n in range(cpus)]
        self.selector = selectors.DefaultSelector()

    def connect(self):
        for worker in self.workers:
            worker["sock"] = sockets.connect(self.address, None, 60)
            self.send(worker, "attach", *worker["name"], 0)
        for worker in self.workers:
            self.receive(worker)
            self.selector.register(worker["sock"], selectors.EVENT_READ, worker)
        for worker in self.workers:
            self.exchange(worker)

    def disconnect(self):
        for worker in self.workers:
            self.selector.unregister(worker["sock"])
            worker["sock"].close()

    def send(self, worker, method, *args):
        data = marshal.dumps(("pyqs", method, args, {}))
        worker["sock"].sendall(protocol.SendingMessage(protocol.MSG_INVOKE, 0, 0, 2, data).data)

    def receive(self, worker):
        data = worker["sock"].recv(1 << 16)
        size = 40 + protocol.ReceivingMessage(data[:40]).data_size
        while len(data) < size:
            data += worker["sock"].recv(1 << 16)
        return marshal.loads(data[40:])

    def exchange(self, worker):
        self.send(worker, "exchange", worker["done"], worker["received"], worker["received"], self.want, True)

    def work(self, seconds):
        """Tasks a second."""
        started, done = time.perf_counter(), 0
        while time.perf_counter() < started + seconds:
            for key, _ in self.selector.select(1):
                worker = key.data
                tasks = self.receive(worker)[1][0]
                worker["done"] = [(task[0], 1, RESULT, (), None) for task in tasks]
                worker["received"] += len(tasks)
                done += len(tasks)
                self.exchange(worker)
        return done / (time.perf_counter() - started)

    def close(self):
        self.disconnect()
        for link in self.nodes:
            link.close()


@contextlib.contextmanager
def definition(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(text)
        yield Path(folder, "job.py")


def workers():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for want in 1, 15:  # as for tasks of 15 ms or more, and of 1 ms
        for count in 2, 2000:
            with (
                definition(ENDLESS) as path,
                server(path, "--no-journal", "--no-progress", workers=0) as (process, uri),
            ):
                crowd = Crowd(uri, count, want)
                crowd.connect()
                crowd.work(1)
                line = f"{count} workers, batches of {want}: {crowd.work(4):,.0f} tasks a second"
                line += f", server {psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB"
                crowd.disconnect()
                line += f"; all reconnect in {timed(crowd.connect)[0]:.2f} s, then {crowd.work(3):,.0f} a second"
                print(line)
                crowd.close()


def queue():
    with definition(BACKLOG) as path, server(path, "--no-journal", "--no-progress") as (process, _):
        print(process.stdout.read(), end="")
        check(process.wait() == 0, "five million tasks")


def imap():
    with pyqs.Cluster(2) as cluster:
        for index, result in enumerate(cluster.imap(abs, range(20_000_000))):
            check(index == result, "imap")
            if index % 4_000_000 == 3_999_999:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                print(f"imap at {index + 1:,}: RSS in MB", [process.memory_info().rss >> 20 for process in family])


def tuples():
    with pyqs.Cluster(1) as cluster:
        space, written = cluster.space, 0
        for size in 10, 1_000_000:
            for number in range(written, size):
                space.write(("job", number))
            written = size
            started = time.perf_counter()
            for _ in range(3000):
                space.write(space.take(("job", size - 1)))
            print(f"take and write among {size:,} tuples: {(time.perf_counter() - started) / 3:.3f} ms")


if __name__ == "__main__":
    use_scratch_home()
    for name in sys.argv[1:] or ["imap", "workers", "queue", "tuples"]:
        {"workers": workers, "queue": queue, "imap": imap, "tuples": tuples}[name]()
