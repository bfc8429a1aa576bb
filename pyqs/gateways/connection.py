"""One client's socket: it feeds a session, holds back the replies, and bounds both buffers."""

import logging
from dataclasses import dataclass, field

from pyqs.gateways.session import OpenSession
from pyqs.wire.loop import Timer
from pyqs.wire.stream import Stream

log = logging.getLogger("pyqs")

# A blocked session is still read, to notice its client leaving, until it has sent this much.
READ_AHEAD = 64 << 10
# A client that is this far behind with its replies is not served until it catches up.
BEHIND = 1 << 20
# That does not stop a Gearman worker's output, so from here on whoever sends to it waits too,
CONGESTED = 32 << 20
# and the client is dropped unless it reads at least `BEHIND` bytes in this many seconds.
PATIENCE = 5.0


@dataclass
class Switchboard:
    """What one gateway's connections know of each other."""

    open: set["Connection"] = field(default_factory=set)
    replying: list["Connection"] = field(default_factory=list)  # those that hold replies back
    serving: "Connection | None" = None


class Connection:
    def __init__(self, stream: Stream, open_session: OpenSession, board: Switchboard) -> None:
        self.stream, self._board = stream, board
        self._held: list[bytes] = []
        self._backlog = 0  # bytes in `_held`, and in `stream.unsent` when last seen
        self._written = 0
        self._reading = True
        self._input_ended = self._hanging_up = self._held_up = False
        self._holding_up: list[Connection] = []
        self._watchdog: Timer | None = None
        self._session = open_session(self, stream.sock.fileno(), stream.peer)
        board.open.add(self)

    def send(self, data: bytes) -> None:
        if not self._held:
            self._board.replying.append(self)
        self._held.append(data)
        self._backlog += len(data)
        if self._backlog > CONGESTED and self._board.serving is not self:
            self._hold_up(self._board.serving)

    def hang_up(self) -> None:
        self._hanging_up = True
        self.send(b"")

    def resume(self) -> None:
        if self._session.unread:
            self.stream.loop.post(self._serve)

    def flush(self) -> None:
        """Called at the end of the turn, after the commit."""
        stream, data = self.stream, b"".join(self._held)
        self._held.clear()
        stream.write(data)
        self._written += len(data)
        was_behind, self._backlog = self._backlog >= BEHIND, len(stream.unsent)
        if self._hanging_up:
            stream.loop.post(stream.close_when_sent)
        elif was_behind and not stream.unsent:
            stream.loop.post(self.drained)

    def received(self, data: bytes) -> None:
        if data:
            self._session.unread += data
        else:
            self._input_ended = True
            self._session.end_input()
        self._serve()

    def drained(self) -> None:
        self._backlog = len(self.stream.unsent) + sum(map(len, self._held))
        self._release_others()
        self._serve()

    def closed(self) -> None:
        self._hanging_up = True
        self._board.open.discard(self)
        self._release_others()
        self._session.close()

    def _serve(self) -> None:
        session, self._board.serving = self._session, self
        while not (session.blocked or self._hanging_up or self._held_up or self._backlog >= BEHIND):
            if not (session.unread and session.step()):
                wanted = not self._input_ended
                if not wanted:
                    self.hang_up()
                break
        else:
            wanted = len(session.unread) < READ_AHEAD and not self._input_ended
        self._board.serving = None
        if wanted != self._reading:
            self._reading = wanted
            self.stream.set_reading(wanted)

    def _hold_up(self, sender: "Connection | None") -> None:
        if sender and not sender._held_up:
            sender._held_up = True
            self._holding_up.append(sender)
        if not self._watchdog:
            self._watch()

    def _watch(self, at_least: int = 0) -> None:
        stream = self.stream
        delivered = self._written - len(stream.unsent)
        if delivered >= at_least:
            self._watchdog = stream.loop.call_later(PATIENCE, lambda: self._watch(delivered + BEHIND))
        else:
            log.warning("dropped the client at %s: it has stopped reading its replies", stream.peer)
            stream.close()

    def _release_others(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None
        while self._holding_up:
            sender = self._holding_up.pop()
            sender._held_up = False
            self.stream.loop.post(sender._serve)
