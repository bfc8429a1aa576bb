"""A running server: the space, the dispatcher and the desks, on one thread behind one address."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pyqs.config import GRACE
from pyqs.server.dispatcher import Dispatcher
from pyqs.server.keeper import QueueKeeper
from pyqs.server.node_desk import NodeDesk
from pyqs.server.owner_desk import OwnerDesk
from pyqs.server.patrol import Patrol
from pyqs.server.records import Ended
from pyqs.server.tuple_desk import TupleDesk
from pyqs.server.worker_desk import WorkerDesk
from pyqs.space.space import Space
from pyqs.wire.address import Address
from pyqs.wire.endpoint import Connection, Methods
from pyqs.wire.freight_desk import FreightDesk
from pyqs.wire.link import LocalLink
from pyqs.wire.loop import Loop, Timer
from pyqs.wire.session import Sessions
from pyqs.wire.stream import Listener, Stream

if TYPE_CHECKING:
    from pyqs.wire.acl import AccessList

_DRAIN_SECONDS = 5.0
_EXIT_SECONDS = 2.0


class Hub:
    """Once it has started, its state belongs to the loop's thread: reach it through `loop.call` or a `link`."""

    def __init__(
        self,
        address: Address | None,
        key: str | None = None,
        acl: "AccessList | None" = None,
        grace: float = GRACE,
    ) -> None:
        self.loop, self.space, self.methods = Loop(), Space(), Methods()
        self.key, self.acl, self.grace = key, acl, grace
        self.dispatcher = Dispatcher(self.space)
        self.welcome: dict[str, Any] = {"run": int.from_bytes(os.urandom(7)), "grace": grace}
        """What every node and worker is told when it arrives."""
        self.keepers: list[QueueKeeper] = []
        self.before_delivery: list[Callable[[list[Ended]], object]] = []  # nobody has heard of these outcomes yet
        self.on_ended: list[Callable[[list[Ended]], object]] = []  # afterwards, so that watching delays nothing
        self.on_close: list[Callable[[], object]] = []  # on the loop's thread, once the nodes have left

        self._sessions = Sessions(self.loop, self.methods, grace)
        self.nodes = NodeDesk(self.loop, self.methods, self.dispatcher, self.welcome)
        self.workers = WorkerDesk(self.loop, self.methods, self.dispatcher, self.nodes, self.welcome)
        self.owners = OwnerDesk(self.loop, self.methods, self.dispatcher, self.nodes, self.workers)
        TupleDesk(self.loop, self.methods, self.space, self.owners.is_doomed)
        FreightDesk(self.methods)

        self._streams: set[Stream] = set()
        self._alarm: tuple[float, Timer] | None = None
        self._patrol = Patrol(self.loop, self.dispatcher, self.owners.warn)
        self._deserted: threading.Event | None = None
        self._listener = self._listen(address) if address else None
        self.address = self._listener.address if self._listener else Address()
        self.loop.after_turn.append(self._after_turn)

    def start(self, *, listening: bool = True) -> None:
        self.loop.start("pyqs-server")
        if listening:
            self.listen()

    def listen(self) -> None:
        """Let peers in, once all that they are to be told is ready. Until then, they wait."""
        if self._listener:
            self.loop.post(self._listener.resume)

    def link(self) -> LocalLink:
        return LocalLink(self.loop, self.methods)

    def node_died(self, node_id: str) -> None:
        self.loop.post(self.nodes.node_died, None, node_id)

    def has_work(self) -> bool:
        ledger = self.dispatcher.ledger
        return ledger.added > ledger.done + ledger.failed + ledger.cancelled

    def dismiss_nodes(self, *, in_order: bool) -> None:
        """Stop handing out tasks, and wait for the nodes to leave.

        In order, running tasks get a few seconds, or the grace period if finalization tasks are to follow
        them. Otherwise workers are killed at once.
        """
        finalizing = in_order and self.workers.has_finalization
        drain = self.grace if finalizing else _DRAIN_SECONDS if in_order else None
        deserted = self._deserted = threading.Event()
        self.loop.post(self.nodes.dismiss_all, drain)
        deserted.wait(None if finalizing else (drain or 0) + _EXIT_SECONDS)

    def close(self) -> None:
        self.loop.post(self._close)
        self.loop.stop()

    def _listen(self, address: Address) -> Listener:
        tls = None
        if not address.path:
            from pyqs.wire.keys import tls_context

            tls = tls_context(self.key, server=True)
        return Listener(self.loop, address, self._serve, tls=tls, acl=self.acl, paused=True)

    def _serve(self, stream: Stream) -> Connection:
        connection = Connection(stream, self.methods)
        self._streams.add(stream)
        connection.on_close.append(lambda: self._streams.discard(stream))
        return connection

    def _after_turn(self) -> None:
        """Act on all that the turn's events have decided."""
        dispatcher, ledger = self.dispatcher, self.dispatcher.ledger
        if ended := ledger.ended:
            ledger.ended = []
            for action in self.before_delivery:
                action(ended)
            self.owners.deliver(ended)
        if dispatcher.orders:
            self.nodes.send_orders()
            self.workers.wake_for_chores()
        self.workers.answer()
        for action in self.on_ended if ended else ():
            action(ended)
        self.owners.report_demand()
        while dispatcher.warnings:
            self.owners.warn(dispatcher.warnings.pop(0))
        self._sessions.flush()
        self._set_alarms()
        if self._deserted and not dispatcher.nodes:
            self._deserted.set()

    def _set_alarms(self) -> None:
        due = self.space.next_due()
        if due is not None and (self._alarm is None or due < self._alarm[0]):
            if self._alarm:
                self._alarm[1].cancel()
            self._alarm = due, self.loop.call_at(due, self._advance)
        if self.dispatcher.ledger.lanes and not self._patrol.is_due:
            self._patrol.schedule()

    def _advance(self) -> None:
        self._alarm = None
        self.space.advance(self.loop.now)

    def _close(self) -> None:
        self._after_turn()
        self.loop.after_turn.remove(self._after_turn)  # what is unfinished now is not to be given an outcome
        for action in self.on_close:
            action()
        self.dispatcher.ledger.lanes.clear()
        self.owners.end_all()
        self._sessions.end_all("left")
        if self._listener:
            self._listener.close()
        for stream in list(self._streams):
            stream.close()
