"""The server's side of a session: messages both ways, in order and exactly once, across broken connections.

Supervisors and clients each keep one. The peer `post`s numbered messages and parks a `poll` for the
server's; either side sends again what the other has not acknowledged. `link` is the peer's side.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from pyqs.errors import Error, Refused
from pyqs.wire import blobs, identity
from pyqs.wire.blobs import Blob
from pyqs.wire.endpoint import LATER, Call, Connection, Methods
from pyqs.wire.loop import Loop

log = logging.getLogger("pyqs")

Request = tuple[int, str, tuple[Any, ...]]
"""(question number, or 0 if no answer is wanted; method; arguments)."""

Notice = tuple[Any, ...]
"""(name, *arguments), from the server."""

LONGEST_PARK = 5.0
_NOTICES_PER_POLL = 64


class Session:
    is_remote = False

    def __init__(self, methods: Methods) -> None:
        self.user: Any = None  # the node or the owner of tasks that it stands for
        self.on_end: list[Callable[[str], object]] = []
        self.is_open = True
        self.may_be_silent = False  # for a process that runs users' code, which can hold the GIL for an hour
        self._methods = methods

    def send(self, *notice: Any, cargo: Iterable[Blob] = ()) -> None:
        raise NotImplementedError

    def handle(self, requests: Iterable[Request]) -> None:
        for number, method, args in requests:
            if self.is_open:
                self._methods.invoke(_SessionCall(self, number), method, args)

    def end(self, reason: str) -> None:
        if self.is_open:
            self.is_open = False
            for action in self.on_end:
                action(reason)


class _SessionCall(Call):
    session: Session

    def __init__(self, session: Session, number: int) -> None:
        self.session, self._number = session, number

    def reply(self, value: Any, cargo: Iterable[Blob] = ()) -> None:
        if self._number:
            self.session.send("answer", self._number, value, None, cargo=cargo)

    def fail(self, error: Error) -> None:
        if self._number:
            self.session.send("answer", self._number, None, (str(error), type(error).__name__))
        else:
            super().fail(error)


class _RemoteSession(Session):
    is_remote = True

    def __init__(self, methods: Methods, peer: dict[str, Any], unsent: "set[_RemoteSession]") -> None:
        super().__init__(methods)
        self.peer = peer
        self.silence = 0.0
        self.connections: list[Connection] = []
        self.received = 0
        self.acknowledged = 0
        self.outbox: list[tuple[Notice, tuple[Blob, ...]]] = []
        self.kept: list[Blob | None] = []  # of acknowledged notices
        self.poll: Call | None = None
        self._unsent = unsent

    def send(self, *notice: Any, cargo: Iterable[Blob] = ()) -> None:
        if self.is_open:
            self.outbox.append((notice, tuple(cargo)))
            self._unsent.add(self)

    def was_heard(self) -> bool:
        """Whether the peer has shown life since this was last asked."""
        connections = self.connections = [each for each in self.connections if each.stream.is_open]
        heard = any(each.heard or self.may_be_silent for each in connections)
        for each in connections:
            each.heard = False
        return heard

    def answer_poll(self) -> None:
        if self.poll:
            batch = self.outbox[:_NOTICES_PER_POLL]
            self.poll.reply([(notice, {blob.id: len(blob.view) for blob in cargo}) for notice, cargo in batch])
            self.poll = None


class Sessions:
    """Keeps remote peers' sessions, and ends those that are dead or silent for the grace period."""

    def __init__(self, loop: Loop, methods: Methods, grace: float) -> None:
        self._loop, self._methods, self._grace = loop, methods, grace
        self._beat = min(grace / 4, LONGEST_PARK)
        self._open: dict[str, _RemoteSession] = {}
        self._unsent: set[_RemoteSession] = set()
        methods.offer(self.open, self.post, self.poll, self.ping, self.goodbye)
        loop.post(self._tick, loop.now)

    def end_all(self, reason: str) -> None:
        for session in list(self._open.values()):
            session.end(reason)

    def flush(self) -> None:
        while self._unsent:
            self._unsent.pop().answer_poll()

    def open(self, call: Call, name: str, peer: dict[str, Any]) -> None:
        try:
            identity.check_compatible(peer)
        except Refused:
            log.warning("refused a peer that runs %s and pyqs %s", peer["python"], peer["pyqs"])
            raise
        if name not in self._open:
            session = self._open[name] = _RemoteSession(self._methods, peer, self._unsent)
            session.on_end.append(lambda _: self._open.pop(name).answer_poll())

    def post(self, call: Call, name: str, first: int, requests: list[Request]) -> None:
        session = self._heard_from(call, name)
        fresh = requests[session.received - first :]
        session.received += len(fresh)
        session.handle(fresh)
        assert call.connection
        call.connection.uploads.clear()

    def poll(self, call: Call, name: str, received: int, downloading: list[str]) -> object:
        """Answers with notices, each with its blobs' sizes. The peer still needs the blobs in `downloading`."""
        session = self._heard_from(call, name)
        session.kept = [blobs.known.get(blob_id) for blob_id in downloading]
        del session.outbox[: max(0, received - session.acknowledged)]
        session.acknowledged = max(received, session.acknowledged)
        session.poll = call
        if session.outbox:
            self._unsent.add(session)
        return LATER

    def ping(self, call: Call) -> None:
        """Only its place among the other messages matters."""

    def goodbye(self, call: Call, reason: str) -> None:
        assert call.session
        call.session.end(reason)

    def _heard_from(self, call: Call, name: str) -> _RemoteSession:
        if not (session := self._open.get(name)):
            raise Refused("the server was restarted, or gave up on this side after a long silence")
        assert call.connection
        if call.connection.user is not session:
            call.connection.user = session
            session.connections.append(call.connection)
            # A dying process closes its sockets a moment before it is seen to be dead.
            call.connection.on_close.append(lambda: self._check_life(session, [0.02, 0.1, 0.5]))
        return session

    def _check_life(self, session: _RemoteSession, delays: list[float]) -> None:
        if session.is_open and identity.is_known_dead(session.peer):
            session.end("died")
        elif session.is_open and delays:
            self._loop.call_later(delays[0], lambda: self._check_life(session, delays[1:]))

    def _tick(self, last: float) -> None:
        now, period = self._loop.now, self._beat / 2
        for session in list(self._open.values()):
            # Time for which the server itself was stalled does not count against its peers.
            session.silence = 0 if session.was_heard() else session.silence + min(now - last, period)
            session.answer_poll()  # the next poll is the heartbeat
            if session.silence >= self._grace:
                session.end(f"was silent for {self._grace:g} s")
        self._loop.call_later(period, lambda: self._tick(now))
