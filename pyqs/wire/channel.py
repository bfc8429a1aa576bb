"""The caller's end of Pyro5: one authenticated connection, for one call at a time."""

import contextlib
import marshal
import socket
from typing import Any

from Pyro5 import protocol
from Pyro5.client import Proxy
from Pyro5.errors import PyroError

from pyqs import errors
from pyqs.wire import sockets
from pyqs.wire.address import OBJECT_NAME, Address

SILENCE = 15.0
"""A server answers even a parked call well within this many seconds, so a longer silence is a broken link."""


class Channel:
    def __init__(self, address: Address, key: str | None = None, timeout: float = SILENCE) -> None:
        self._address = address
        self._wire = _Wire(sockets.connect(address, key, timeout))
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

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._reader = sock.makefile("rb", 64 * 1024)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:  # unlike `sendall`, this gives a slow link the whole timeout for each piece
            rest = rest[self.sock.send(rest) :]

    def recv(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionResetError("the connection was closed")
        return data

    def close(self) -> None:
        self._reader.close()
        self.sock.close()
