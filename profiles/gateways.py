"""pyqs's gateways beside beanstalkd and gearmand, on loopback, with the same clients in the same run.

    python profiles/gateways.py [--seconds 3] [--rounds 3] [--only durable memory size]

Each connection is a process of its own with one request in flight. Beanstalk's client is greenstalk,
and Gearman's is the one below. Every job that was acknowledged is counted or taken back and checked.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time

import greenstalk
import psutil
from harness import BIN, check, table

BODY = b"x" * 100
MANY = 16
CAN_DO, JOB_CREATED, GRAB_JOB, JOB_ASSIGN, WORK_COMPLETE, SUBMIT_JOB_BG = 1, 8, 9, 11, 13, 18


class Beanstalk:
    def __init__(self, port):
        self.client = greenstalk.Client(("127.0.0.1", port), encoding=None)

    def produce(self):
        self.client.put(BODY)

    def consume(self):
        job = self.client.reserve()
        check(job.body == BODY, "a job's body")
        self.client.delete(job)

    def queued(self):
        return self.client.stats()["current-jobs-ready"]

    @staticmethod
    def small_job(number):
        return b"put 65536 0 60 16\r\n%016d\r\n" % number


class Gearman:
    def __init__(self, port):
        self.sock = socket.create_connection(("127.0.0.1", port))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.sock.makefile("rb")
        self.sock.sendall(self.packet(CAN_DO, b"f"))

    @staticmethod
    def packet(kind, *arguments):
        payload = b"\0".join(arguments)
        return struct.pack(">4sII", b"\0REQ", kind, len(payload)) + payload

    def ask(self, expected, kind, *arguments):
        self.sock.sendall(self.packet(kind, *arguments))
        _, answer, size = struct.unpack(">4sII", self.input.read(12))
        check(answer == expected, f"packet {answer} in reply to {kind}")
        return self.input.read(size)

    def produce(self):
        # libgearman makes up a unique id for each job too, and gearmand's SQLite store needs one.
        self.ask(JOB_CREATED, SUBMIT_JOB_BG, b"f", os.urandom(18).hex().encode(), BODY)

    def consume(self):
        handle, _, body = self.ask(JOB_ASSIGN, GRAB_JOB).split(b"\0", 2)
        check(body == BODY, "a job's body")
        self.sock.sendall(self.packet(WORK_COMPLETE, handle, b""))

    def queued(self):
        self.sock.sendall(b"status\n")
        rows = [row.split(b"\t") for row in iter(self.input.readline, b".\n")]
        return sum(int(total) - int(running) for _, total, running, _ in rows)

    @classmethod
    def small_job(cls, number):
        return cls.packet(SUBMIT_JOB_BG, b"f", b"", b"%016d" % number)


class GearmanWithUniques(Gearman):
    @classmethod
    def small_job(cls, number):
        return cls.packet(SUBMIT_JOB_BG, b"f", b"%036d" % number, b"%016d" % number)


def command(client, ours, durable, port, folder):
    if ours:
        gateway = "--beanstalk" if client is Beanstalk else "--gearman"
        return [BIN / "pyqs-server", "-p", 0, gateway, port, *([] if durable else ["--no-journal"])]
    if client is Beanstalk:
        return ["beanstalkd", "-l", "127.0.0.1", "-p", port, *(["-b", folder, "-f", 0] if durable else [])]
    store = ["-q", "libsqlite3", "--libsqlite3-db", f"{folder}/jobs.db"] if durable else []
    return ["gearmand", "-L", "127.0.0.1", "-p", port, "-l", "none", *store]


@contextlib.contextmanager
def server(client, ours, durable):
    """(port, process) of a fresh server. Its files are on the current folder's disk: /tmp may be memory."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=".", prefix=".gateways-") as folder:
        name, *arguments = map(str, command(client, ours, durable, port, folder))
        path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"{name} is not installed")
        environment = {**os.environ, "PYQS_HOME": folder}
        with subprocess.Popen([path, *arguments], env=environment, stderr=subprocess.DEVNULL) as process:
            try:
                while not listens(port):
                    check(process.poll() is None, f"{name} did not start")
                    time.sleep(0.02)
                yield port, process
            finally:
                process.kill()


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def drive(client, port, consume, start, seconds):
    connection, jobs = client(port), 0
    time.sleep(max(0, start - time.time()))
    while time.time() < start + seconds:
        connection.produce()
        if consume:
            connection.consume()
        jobs += 1
    return jobs


def rate(client, ours, durable, connections, seconds):
    """Jobs a second: acknowledged if `durable`, else put, taken and finished."""
    with server(client, ours, durable) as (port, _), multiprocessing.Pool(connections) as pool:
        calls = [(client, port, not durable, time.time() + 0.5, seconds)] * connections
        jobs = sum(pool.starmap(drive, calls, chunksize=1))
        # A Gearman job whose worker left in the instant of finishing it may be back in the queue.
        check(client(port).queued() - jobs * durable in range(1 if durable else connections + 1), "jobs left")
    return jobs / seconds


def megabytes(client, count):
    with server(client, ours=True, durable=True) as (port, process):
        with socket.create_connection(("127.0.0.1", port)) as sock, sock.makefile("rb") as replies:
            for first in range(0, count, 1000):
                sock.sendall(b"".join(client.small_job(number) for number in range(first, first + 1000)))
                for _ in range(1000):
                    if client is Beanstalk:
                        replies.readline()
                    else:
                        replies.read(int.from_bytes(replies.read(12)[8:]))
        check(client(port).queued() == count, "jobs held")
        return psutil.Process(process.pid).memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["durable", "memory", "size"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()

    cases = [("durable", f"synced, {MANY} producers", MANY), ("memory", "in memory, 1 connection", 1)]
    cases.append(("memory", f"in memory, {MANY} connections", MANY))
    rows = []
    for client in Beanstalk, Gearman:
        for part, title, connections in cases:
            if part in options.only:
                rounds = [
                    [rate(client, ours, part == "durable", connections, options.seconds) for ours in (True, False)]
                    for _ in range(options.rounds)
                ]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                rows.append([f"{client.__name__}, {title}", ours, theirs, ours / theirs])
    if rows:
        print(table(["jobs a second", "pyqs", "the original", "ratio"], rows), end="\n\n")
    if "size" in options.only:
        titles = {
            Beanstalk: "Beanstalk",
            Gearman: "Gearman",
            GearmanWithUniques: "Gearman, 36-byte unique ids",
        }
        rows = [[title, megabytes(client, 1_000_000)] for client, title in titles.items()]
        print(table(["a million jobs of 16 bytes", "pyqs, MB"], rows))


if __name__ == "__main__":
    main()
