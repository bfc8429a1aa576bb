import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyqs.launch.multiplexer import WINDOW, Multiplexer
from pyqs.wire.loop import Loop
from pyqs.wire.stream import Stream
from tests.support import wait_until


class End:
    def __init__(self, sock):
        self.loop, self.dialled, self.notes = Loop(), [], []
        with sock:
            fd = sock.fileno()
            self.link = Multiplexer(self.loop, fd, fd, dial=self.dial, on_note=self.notes.append, on_close=list)
        self.loop.start("end")

    def dial(self):
        ours, theirs = socket.socketpair()
        self.dialled.append(theirs)
        return ours

    def connect(self, other):
        near, ours = socket.socketpair()
        stream = Stream(self.loop, ours, "-")
        self.loop.call(lambda: stream.start(self.link.carry(stream)))
        wait_until(lambda: other.dialled)
        far = other.dialled.pop()
        for sock in near, far:
            sock.settimeout(20)
        return near, far


@pytest.fixture
def ends():
    pair = [End(sock) for sock in socket.socketpair()]
    yield pair
    for end in pair:
        end.loop.call(end.link.close)
        end.loop.stop()


def test_connections_from_both_ends_deliver_all_before_they_close(ends):
    def send(sock, data):
        with sock:
            sock.sendall(data)

    def receive(sock):
        with sock, sock.makefile("rb") as stream:
            return stream.read()

    sent = [random.Random(size).randbytes(size) for size in (0, 1, 65536, WINDOW, WINDOW + 1, 5 * WINDOW)]
    pairs = [ends[n % 2].connect(ends[1 - n % 2]) for n in range(len(sent))]
    with ThreadPoolExecutor(2 * len(sent)) as pool:
        sending = pool.map(send, [near for near, _ in pairs], sent)
        assert list(pool.map(receive, [far for _, far in pairs])) == sent
        list(sending)


def test_a_stalled_reader_holds_up_only_its_own_sender(ends):
    (flood, _stalled), (near, far) = ends[0].connect(ends[1]), ends[0].connect(ends[1])
    flood.settimeout(0.3)
    accepted = 0
    with pytest.raises(TimeoutError):
        while accepted < 50 * WINDOW:
            accepted += flood.send(bytes(65536))
    assert accepted < 3 * WINDOW
    near.sendall(b"small")
    assert far.recv(10) == b"small"


def test_notes_arrive_and_a_closed_link_closes_its_connections(ends):
    near, far = ends[0].connect(ends[1])
    ends[0].loop.call(ends[0].link.tell, "hello", 1)
    assert wait_until(lambda: ends[1].notes) == [["hello", 1]]
    ends[0].loop.call(ends[0].link.close)
    assert near.recv(1) == far.recv(1) == b""
