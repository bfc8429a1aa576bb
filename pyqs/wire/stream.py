"""Non-blocking connections on a `Loop`, with TLS and back-pressure."""

import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from pyqs.wire import sockets
from pyqs.wire.address import Address
from pyqs.wire.loop import READ, WRITE, Loop

if TYPE_CHECKING:
    from pyqs.wire.acl import AccessList

log = logging.getLogger("pyqs")

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HANDSHAKE_SECONDS = 30
_TLS_RECORD = 16 * 1024
_TLS_ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])  # an alert record, so that the peer can say why


class Receiver(Protocol):
    def received(self, data: bytes) -> None:
        """Bytes have arrived. Empty ones mean that the peer will send no more."""

    def drained(self) -> None:
        """What had to wait in `Stream.unsent` has left."""

    def closed(self) -> None:
        """The connection is gone. Called once, never from inside `write`."""


class Stream:
    receiver: Receiver

    def __init__(self, loop: Loop, sock: socket.socket, peer: str) -> None:
        sock.setblocking(False)
        self.loop, self.sock, self.peer = loop, sock, peer
        self.unsent = bytearray()
        self.is_open = True
        self._reading = True
        self._closing = False
        self._events = 0

    def start(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._watch()

    def write(self, data: bytes) -> None:
        if not self.is_open:
            return
        if self.unsent:
            self.unsent += data
        elif (sent := self._send(data)) < len(data):
            self.unsent += memoryview(data)[sent:]
            self._watch()

    def set_reading(self, wanted: bool) -> None:
        self._reading = wanted
        self._watch()

    def close_when_sent(self) -> None:
        self._closing = True
        self.set_reading(False)
        if not self.unsent:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.loop.watch(self.sock.fileno(), 0)
            self.is_open = False
            self.sock.close()
            self.unsent = bytearray()
            self.receiver.closed()

    def _watch(self) -> None:
        events = READ * self._reading | WRITE * bool(self.unsent)
        if self.is_open and events != self._events:
            self._events = events
            self.loop.watch(self.sock.fileno(), events, self._on_ready)

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self.sock.send(data)
        except _WOULD_BLOCK:
            return 0
        except OSError:
            self.loop.post(self.close)
            return len(data)

    def _on_ready(self, events: int) -> None:
        if events & WRITE and self.unsent:
            del self.unsent[: self._send(self.unsent)]
            if not self.unsent:
                self._watch()
                if self._closing:
                    self.close()
                else:
                    self.receiver.drained()
        if events & READ and self.is_open and self._reading:
            self._read()

    def _read(self) -> None:
        scratch = self.loop.scratch
        try:
            size = last = self.sock.recv_into(scratch)
        except _WOULD_BLOCK:
            return
        except OSError:
            self.close()
            return
        # TLS gives one record a call. An error or the end that this meets is met again in the next turn.
        while last == _TLS_RECORD and size + _TLS_RECORD <= len(scratch):
            try:
                size += (last := self.sock.recv_into(scratch[size:]))
            except OSError:
                break
        if not size:
            self.set_reading(False)
        self.receiver.received(bytes(scratch[:size]))


class Listener:
    """Accepts connections, and passes on only those that the access list and TLS admit.

    It binds at once, so that the caller learns of a port in use, and accepts from the next turn of the loop,
    or, if `paused`, from `resume` on.
    """

    def __init__(
        self,
        loop: Loop,
        address: Address,
        serve: Callable[[Stream], Receiver],
        *,
        tls: ssl.SSLContext | None = None,
        acl: "AccessList | None" = None,
        paused: bool = False,
    ) -> None:
        self._loop, self._serve, self._tls, self._acl = loop, serve, tls, acl
        self._sock, self.address = sockets.listen(address)
        self._sock.setblocking(False)
        self._greeting: set[ssl.SSLSocket] = set()
        self._last_refusal = ""
        if not paused:
            loop.post(self.resume)

    def close(self) -> None:
        self._loop.watch(self._sock.fileno(), 0)
        self._sock.close()
        for sock in list(self._greeting):
            self._drop(sock)
        if self.address.path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.path)

    def resume(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.watch(self._sock.fileno(), READ, self._accept)

    def _accept(self, _events: int) -> None:
        try:
            sock, remote = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._refuse(f"cannot accept connections on {self.address}: {error.strerror}; see `ulimit -n`")
            self._loop.watch(self._sock.fileno(), 0)
            self._loop.call_later(0.2, self.resume)
            return
        if self.address.path:
            self._admit(sock, "-")
        elif self._acl and not self._acl.admits(remote[0]):
            self._refuse(f"refused {remote[0]}: the access list does not allow it")
            with contextlib.suppress(OSError), sock:
                sock.send(_TLS_ACCESS_DENIED if self._tls else b"")
        else:
            with contextlib.suppress(OSError):  # the peer has left already
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if self._tls:
                    self._start_tls(self._tls, sock, remote[0])
                else:
                    self._admit(sock, remote[0])

    def _start_tls(self, tls: ssl.SSLContext, plain: socket.socket, peer: str) -> None:
        plain.setblocking(False)
        sock = tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
        self._greeting.add(sock)
        timer = self._loop.call_later(_HANDSHAKE_SECONDS, lambda: self._drop(sock))

        def shake(_events: int) -> None:
            try:
                sock.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wait:
                self._loop.watch(sock.fileno(), READ if wait.errno == ssl.SSL_ERROR_WANT_READ else WRITE, shake)
                return
            except OSError as error:
                if not isinstance(error, ssl.SSLEOFError | ConnectionError):
                    self._refuse(f"refused {peer}: it does not have this server's key")
                self._drop(sock)
            else:
                self._greeting.discard(sock)
                self._admit(sock, peer)
            timer.cancel()

        self._loop.watch(sock.fileno(), READ, shake)

    def _drop(self, sock: ssl.SSLSocket) -> None:
        if sock in self._greeting:
            self._greeting.remove(sock)
            self._loop.watch(sock.fileno(), 0)
            sock.close()

    def _admit(self, sock: socket.socket, peer: str) -> None:
        stream = Stream(self._loop, sock, peer)
        stream.start(self._serve(stream))

    def _refuse(self, message: str) -> None:
        if message != self._last_refusal:  # a peer that keeps trying must not flood the log
            self._last_refusal = message
            log.warning(message)
