"""Many connections over one byte stream, opened from either end.

Each connection may have only a window of bytes on their way, and connections take turns in small
pieces. So neither a large transfer nor a reader that has stalled holds up the others.
"""

import itertools
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from pyqs.errors import Unreachable
from pyqs.wire.loop import READ, WRITE, Loop
from pyqs.wire.stream import Stream

WINDOW = 1024 * 1024
SILENCE = 8  # seconds without a byte, after which the link counts as dropped

_PIECE = 256 * 1024
_HEADER = struct.Struct("!BiI")  # kind, connection, size of the body
_OPEN, _DATA, _CREDIT, _CLOSE, _NOTE, _PULSE = range(6)


class Multiplexer:
    """One end. It belongs to its loop's thread, and works on copies of the two descriptors.

    `carry` suits a `Listener`; for each connection carried, the other end calls its `dial`, which returns a
    socket or raises `Unreachable`. `tell` reaches the other end's `on_note`. `on_close` is called once.
    """

    def __init__(
        self,
        loop: Loop,
        read_fd: int,
        write_fd: int,
        *,
        dial: Callable[[], socket.socket] | None = None,
        on_note: Callable[[list[Any]], object],
        on_close: Callable[[], object],
    ) -> None:
        self.is_open = True
        self.fell_silent = False
        self._loop, self._dial, self._on_note, self._on_close = loop, dial, on_note, on_close
        self._in, self._out = os.dup(read_fd), os.dup(write_fd)
        os.set_blocking(self._in, False)
        os.set_blocking(self._out, False)
        self._unread, self._unsent = bytearray(), bytearray()
        self._lanes: dict[int, _Lane] = {}  # those opened here count up from 1, the peer's down from -1
        self._waiting: dict[_Lane, None] = {}  # those with something to send, in the order of their turns
        self._numbers = itertools.count(1)
        self._blocked = self._flush_is_due = False
        self._silent_for = 0
        loop.watch(self._in, READ, self._read)
        loop.call_later(1, self._pulse)

    def carry(self, stream: Stream) -> "_Lane":
        number = next(self._numbers)
        lane = self._lanes[number] = _Lane(self, number, stream)
        self._put(_OPEN, number)
        return lane

    def tell(self, *note: Any) -> None:
        """Send values that JSON can hold."""
        self._put(_NOTE, 0, json.dumps(note).encode())

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for fd in self._in, self._out:
                self._loop.watch(fd, 0)
                os.close(fd)
            for lane in list(self._lanes.values()):
                lane.stream.close()
            self._on_close()

    def _pulse(self) -> None:
        """Beats are counted, not timed, so that a stall of our own is not held against the peer."""
        self._silent_for += 1
        if self.is_open and self._silent_for > SILENCE:
            self.fell_silent = True
            self.close()
        elif self.is_open:
            self._put(_PULSE, 0)
            self._loop.call_later(1, self._pulse)

    # Sending

    def _put(self, kind: int, number: int, body: bytes | bytearray = b"") -> None:
        self._unsent += _HEADER.pack(kind, number, len(body))
        self._unsent += body
        self._flush_soon()

    def _queue(self, lane: "_Lane") -> None:
        self._waiting[lane] = None
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_is_due and not self._blocked:
            self._flush_is_due = True
            self._loop.post(self._flush)  # one write for all that this turn of the loop has brought

    def _flush(self, _events: int = WRITE) -> None:
        if not self.is_open:
            return
        while self._waiting and len(self._unsent) < _PIECE:
            lane = next(iter(self._waiting))
            del self._waiting[lane]
            self._give_turn(lane)
        try:
            del self._unsent[: os.write(self._out, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        self._flush_is_due = False
        if self._blocked != bool(self._unsent or self._waiting):
            self._blocked = not self._blocked
            self._loop.watch(self._out, WRITE * self._blocked, self._flush)

    def _give_turn(self, lane: "_Lane") -> None:
        if piece := lane.next_piece():
            self._put(_DATA, lane.number, piece)
        if lane.backlog and lane.credit:
            self._waiting[lane] = None
        elif lane.at_end and not lane.backlog and lane.number in self._lanes:
            del self._lanes[lane.number]
            self._put(_CLOSE, lane.number)
            lane.stream.close_when_sent()

    # Receiving

    def _read(self, _events: int) -> None:
        if not self.is_open:
            return
        try:
            size = os.readv(self._in, [self._loop.scratch])
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self.close()
            return
        self._silent_for = 0
        unread = self._unread
        unread += self._loop.scratch[:size]
        while self.is_open and len(unread) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(unread)
            end = _HEADER.size + size
            if kind > _PULSE:  # something else has written to the stream, and no frame can be trusted
                self.close()
            elif len(unread) < end:
                return
            else:
                body = bytes(unread[_HEADER.size : end])
                del unread[:end]
                self._obey(kind, -number, body)

    def _obey(self, kind: int, number: int, body: bytes) -> None:
        if kind == _NOTE:
            self._on_note(json.loads(body))
        elif kind == _OPEN:
            self._open(number)
        elif lane := self._lanes.get(number):
            if kind == _DATA:
                lane.deliver(body)
            elif kind == _CREDIT:
                lane.credit += int.from_bytes(body)
                self._queue(lane)
            elif kind == _CLOSE:
                del self._lanes[number]
                lane.backlog.clear()
                lane.at_end = True
                lane.stream.close_when_sent()

    def _open(self, number: int) -> None:
        try:
            sock = self._dial() if self._dial else None
        except Unreachable:
            sock = None
        if sock:
            stream = Stream(self._loop, sock, "-")
            self._lanes[number] = _Lane(self, number, stream)
            stream.start(self._lanes[number])
        else:
            self._put(_CLOSE, number)


class _Lane:
    """One carried connection, as the `Receiver` of its socket at this end."""

    def __init__(self, owner: Multiplexer, number: int, stream: Stream) -> None:
        self._owner, self.number, self.stream = owner, number, stream
        self.backlog = bytearray()  # read from the socket, and waiting for a turn or for credit
        self.credit = WINDOW
        self.at_end = False
        self._owed = 0  # credit that the peer has earned

    def next_piece(self) -> bytearray:
        piece = self.backlog[: min(self.credit, _PIECE)]
        del self.backlog[: len(piece)]
        self.credit -= len(piece)
        self.stream.set_reading(not self.at_end and len(self.backlog) < _PIECE)
        return piece

    def deliver(self, data: bytes) -> None:
        self.stream.write(data)
        self._owed += len(data)
        if not self.stream.unsent:
            self.drained()

    def received(self, data: bytes) -> None:
        self.backlog += data
        self.at_end = not data
        if len(self.backlog) >= _PIECE:
            self.stream.set_reading(False)
        self._owner._queue(self)

    def drained(self) -> None:
        if self._owed >= WINDOW // 4:
            self._owner._put(_CREDIT, self.number, self._owed.to_bytes(4))
            self._owed = 0

    def closed(self) -> None:
        self.received(b"")
