"""The caller's end of Pyro5: one authenticated connection, for one call at a time."""

import contextlib
import marshal
import os
import select
import socket
import threading
import time
from typing import Any

from Pyro5 import protocol
from Pyro5.client import Proxy
from Pyro5.errors import PyroError

from pyqs import errors
from pyqs.wire import sockets
from pyqs.wire.address import OBJECT_NAME, Address

SILENCE = 15.0
"""A server answers even a parked call well within this many seconds, so a longer silence is a broken link."""

_FIRST_READ = 16 * 1024
_BRISK_SECONDS = 0.0003


class Channel:
    def __init__(
        self, address: Address, key: str | None = None, timeout: float = SILENCE, may_spin: bool = False
    ) -> None:
        """`may_spin` is for a thread that has a core to itself and shares the GIL with nobody."""
        self._address = address
        self._thread = threading.get_ident()
        self._wire = _Wire(sockets.connect(address, key, timeout), may_spin)
        # A proxy that dialled for itself would take its TLS settings from Pyro5's global configuration.
        self._proxy = Proxy(f"PYRO:{OBJECT_NAME}@unused:1")
        self._proxy._pyroConnection = self._wire
        self._proxy._pyroSerializer = "marshal"
        self._proxy._pyroRawWireResponse = True  # skips a walk over the reply, for objects that we never send

    def call(self, method: str, *args: Any) -> Any:
        """Raises `Unreachable` if the link broke, whether or not the server got the call."""
        if self._proxy._pyroConnection is None:
            raise errors.Unreachable(f"the connection to {self._address} is closed")
        try:
            if self._thread != (thread := threading.get_ident()):
                self._thread = thread
                self._proxy._pyroClaimOwnership()
            reply = self._proxy._pyroInvoke(method, args, {})
        except OSError as error:
            self.close()
            raise sockets.explain(error, self._address) from None
        except PyroError as error:
            self.close()
            raise errors.Refused(f"cannot talk to {self._address} as a pyqs server: {error}") from None
        value = marshal.loads(reply.data)
        if reply.flags & protocol.FLAGS_EXCEPTION:
            raise errors.rebuild(*value["args"])
        return value

    def interrupt(self) -> None:
        """Make a call that another thread is waiting in raise `Unreachable`."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._wire.sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self._wire.close()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Wire:
    """Stands in for Pyro5's `SocketConnection`, which reads thrice per message and sends in quadratic time."""

    objectId = OBJECT_NAME

    def __init__(self, sock: socket.socket, may_spin: bool) -> None:
        self.sock, self._may_spin = sock, may_spin
        self._is_brisk = False
        self._unread = b""
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:  # unlike `sendall`, this gives a slow link the whole timeout for each piece
            rest = rest[self.sock.send(rest) :]

    def recv(self, size: int) -> bytes | bytearray:
        if not self._unread:
            self._unread = self._first_read()
        data, self._unread = self._unread[:size], self._unread[size:]
        return data if len(data) == size else self._complete(data, size)

    def _first_read(self) -> bytes:
        """While replies come at once, watch for the next: waking from sleep would take as long as the call."""
        deadline = time.monotonic() + _BRISK_SECONDS
        while self._is_brisk and not self._poll.poll(0) and time.monotonic() < deadline:
            os.sched_yield()
        data = self.sock.recv(_FIRST_READ)
        self._is_brisk = self._may_spin and time.monotonic() < deadline
        return data

    def _complete(self, start: bytes, size: int) -> bytearray:
        whole = bytearray(size)
        whole[: len(start)] = start
        rest = memoryview(whole)[len(start) :]
        while rest:
            if not (count := self.sock.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[count:]
        return whole

    def close(self) -> None:
        self.sock.close()
