"""Network namespaces, and a link that is slow or can fall silent."""

import contextlib
import itertools
import os
import queue
import socket
import subprocess
import threading
import time

import pytest

from tests.support import missing, require

_numbers = itertools.count()


class Namespace:
    """A network, and a host name, of its own. `enter` is the command prefix that runs something in it."""

    def __init__(self, hostname):
        unshare = [require("unshare"), "--net", "--uts"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            missing("making a network namespace needs root")
        self._ip = require("ip")
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", f"hostname {hostname}; echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.defpath},  # unmarked, since it may outlive the test that made it
        )
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.enter = [require("nsenter"), f"--target={self.pid}", "--net", "--uts"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, self._ip, *words.split()], check=True)

    def run(self, *command, **options):
        return subprocess.run([*self.enter, *command], check=True, capture_output=True, text=True, **options).stdout

    def connect(self, address, other, other_address):
        """Lay a cable to another namespace. The machine's own network is never touched."""
        name = f"cable{next(_numbers)}"
        self.ip(f"link add name {name} type veth peer name {name} netns {other.pid}")
        for end, own in (self, address), (other, other_address):
            end.ip(f"address add {own}/24 dev {name}")
            end.ip(f"link set {name} up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


@pytest.fixture
def make_namespace():
    with contextlib.ExitStack() as stack:
        yield lambda hostname: stack.enter_context(Namespace(hostname))


class Line:
    """Forwards a loopback port of its own to another, `delay` seconds late in each direction."""

    def __init__(self, port, delay=0.0):
        self._target, self._delay = port, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._muted = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def fall_silent(self):
        """The open connections deliver nothing more, and neither end is told."""
        self._muted.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                self._sockets += ends
                for source, sink in ends, ends[::-1]:
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    on_the_way = queue.SimpleQueue()
                    threading.Thread(target=self._read, args=[source, on_the_way], daemon=True).start()
                    threading.Thread(target=self._write, args=[sink, on_the_way], daemon=True).start()

    def _read(self, source, on_the_way):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                on_the_way.put((time.monotonic() + self._delay, data))
        on_the_way.put(None)

    def _write(self, sink, on_the_way):
        with contextlib.suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                time.sleep(max(0, due - time.monotonic()))
                if sink not in self._muted:
                    sink.sendall(data)
            if sink not in self._muted:
                sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self._listener, *self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
