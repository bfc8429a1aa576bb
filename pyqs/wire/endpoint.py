"""The server's end of Pyro5.

Pyro5's own daemon gives each connection a thread, and a method that blocks never learns that its
caller has left. Here a call that must wait is an object to answer later, so a parked worker costs
no thread. The messages are Pyro5's, and a stock `Proxy` can connect.
"""

import logging
import marshal
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from Pyro5 import protocol
from Pyro5.errors import PyroError

from pyqs.errors import Error, Refused
from pyqs.wire.stream import Stream

if TYPE_CHECKING:
    from pyqs.wire.blobs import Blob
    from pyqs.wire.session import Session

log = logging.getLogger("pyqs")

LATER = object()
"""Returned by a method that will answer through `Call.reply`."""

_HEADER_SIZE = 40
_MARSHAL = 2


class Call:
    """One request, which arrived either directly on a `connection` or as a message in a `session`."""

    connection: "Connection | None" = None
    session: "Session | None" = None

    def reply(self, value: Any, cargo: "Iterable[Blob]" = ()) -> None:
        """Answer with plain data: what `marshal` can carry. Only an answer in a session can bring blobs."""

    def fail(self, error: Error) -> None:
        log.error("%s", error)


class Methods(dict[str, Callable[..., Any]]):
    """What a server offers, by name. Each takes the `Call` and its arguments, on the loop's thread."""

    def offer(self, *methods: Callable[..., Any]) -> None:
        self.update((method.__name__, method) for method in methods)

    def invoke(self, call: Call, name: str, args: Any) -> None:
        try:
            if name not in self:
                raise Refused(f"this server does not offer {name!r}")
            value = self[name](call, *args)
            if value is not LATER:
                call.reply(value)
        except Error as error:
            call.fail(error)
        except Exception as error:
            log.exception("internal error in %r; please report it", name)
            call.fail(Error(f"the server failed in {name!r}: {error!r}"))


class Connection:
    """One authenticated peer."""

    def __init__(self, stream: Stream, methods: Methods) -> None:
        self.stream = stream
        self.user: Any = None  # the worker or the session that has claimed this connection
        self.uploads: dict[str, Any] = {}  # blobs, held until the message that refers to them has come
        self.heard = True  # set by every read, for whoever wants to know of silence
        self.on_close: list[Callable[[], object]] = []
        self._methods = methods
        self._buffer = bytearray()

    def received(self, data: bytes) -> None:
        if not data:
            self.stream.close()
            return
        self.heard = True
        buffer = self._buffer
        buffer += data
        try:
            while len(buffer) >= _HEADER_SIZE and self.stream.is_open:
                message = protocol.ReceivingMessage(buffer[:_HEADER_SIZE])
                end = _HEADER_SIZE + message.annotations_size + message.data_size
                if len(buffer) < end:
                    return
                message.add_payload(buffer[_HEADER_SIZE:end])
                del buffer[:end]
                self._handle(message)
        except (PyroError, ValueError, EOFError, TypeError, KeyError) as error:
            log.warning("dropped a connection that does not speak Pyro5: %s", error)
            self.stream.close()

    def drained(self) -> None:
        pass  # callers wait for each reply, so replies cannot pile up

    def closed(self) -> None:
        self.uploads.clear()
        for action in self.on_close:
            action()

    def _handle(self, message: Any) -> None:
        call = _PyroCall(self, message.seq, message.serializer_id)
        if message.type == protocol.MSG_CONNECT:
            call.send(protocol.MSG_CONNECTOK, 0, {"handshake": "hello", "meta": self._metadata()})
            return
        if message.serializer_id == _MARSHAL:
            # Pyro5's wrapper of marshal would then walk the whole batch, looking for objects to rebuild.
            _, name, args, _ = marshal.loads(message.data)
        else:
            _, name, args, _ = _serializer(message.serializer_id).loadsCall(message.data)
        if name == "get_metadata":
            call.reply(self._metadata())
        else:
            self._methods.invoke(call, name, args)

    def _metadata(self) -> dict[str, list[str]]:
        return {"methods": list(self._methods), "oneway": [], "attrs": []}


class _PyroCall(Call):
    connection: Connection

    def __init__(self, connection: Connection, sequence: int, serializer: int) -> None:
        self.connection, self._sequence, self._serializer = connection, sequence, serializer

    def reply(self, value: Any, cargo: "Iterable[Blob]" = ()) -> None:
        self.send(protocol.MSG_RESULT, 0, value)

    def fail(self, error: Error) -> None:
        as_pyro_error = {"__class__": "Pyro5.errors.PyroError", "__exception__": True}
        self.send(
            protocol.MSG_RESULT, protocol.FLAGS_EXCEPTION, as_pyro_error | {"args": (str(error), type(error).__name__)}
        )

    def send(self, kind: int, flags: int, value: Any) -> None:
        data = (marshal if self._serializer == _MARSHAL else _serializer(self._serializer)).dumps(value)
        message = protocol.SendingMessage(kind, flags, self._sequence, self._serializer, data)
        self.connection.stream.write(message.data)


def _serializer(number: int) -> Any:
    from Pyro5.serializers import serializers_by_id

    return serializers_by_id[number]
