"""A worker's connection to a server in its own process."""

import marshal
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from pyqs.errors import Error
from pyqs.server.hub import Hub
from pyqs.wire.blobs import Blob
from pyqs.wire.endpoint import Call, Connection
from pyqs.wire.stream import Stream

T = TypeVar("T")


class LocalLine:
    """Stands in for a `Redialler`, for its `Channel` and for the stream under both."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._connection = Connection(cast(Stream, self), hub.methods)
        self.is_open = True

    def call(self, method: str, *args: Any) -> Any:
        return self._hub.loop.wait(self.question(method, *args))

    def attempt(self, work: Callable[["LocalLine"], T]) -> T:
        return work(self)

    def question(self, method: str, *args: Any) -> Future[Any]:
        """The future answer. The server has seen the call by the time that this returns."""
        call = _LocalCall(self._connection)
        self._hub.loop.call(self._hub.methods.invoke, call, method, _as_if_sent(args))
        return call.answer

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._connection.closed()


class _LocalCall(Call):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.answer: Future[Any] = Future()

    def reply(self, value: Any, cargo: Iterable[Blob] = ()) -> None:
        self.answer.set_result(_as_if_sent(value))

    def fail(self, error: Error) -> None:
        self.answer.set_exception(error)


def _as_if_sent(value: Any) -> Any:
    """Neither side may keep hold of the other's lists and buffers."""
    return marshal.loads(marshal.dumps(value))
