"""The calls that workers make. `exchange` is the one that every task passes through."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyqs.errors import Unreachable
from pyqs.server.dispatcher import Dispatcher, workers_needed
from pyqs.server.node_desk import NodeDesk
from pyqs.server.records import NodeRecord, TaskEntry, WorkerRecord
from pyqs.wire.blobs import Cargo
from pyqs.wire.endpoint import LATER, Call, Connection, Methods
from pyqs.wire.loop import Loop
from pyqs.wire.messages import Assignment, Chore, Failure, Outcome
from pyqs.wire.session import LONGEST_PARK

_LABELS = {"initialize": "the initialization task", "finalize": "the finalization task"}


@dataclass(eq=False)
class _Seat:
    """A worker's connection, and its `exchange` if that waits for an answer."""

    worker: WorkerRecord
    connection: Connection
    initialized: int  # how many of the initialization tasks it has run
    call: Call | None = None
    since: float = 0


class WorkerDesk:
    def __init__(
        self, loop: Loop, methods: Methods, dispatcher: Dispatcher, nodes: NodeDesk, welcome: dict[str, Any]
    ) -> None:
        self._loop, self._dispatcher, self._nodes, self._welcome = loop, dispatcher, nodes, welcome
        self._seats: dict[WorkerRecord, _Seat] = {}
        self._due_answers: list[tuple[_Seat, int | None]] = []  # to be answered in this turn, with their `want`
        self._reclaims: dict[WorkerRecord, Call] = {}
        self._chores: dict[str, list[tuple[bytes, Cargo]]] = {"initialize": [], "finalize": []}
        self.on_chore_failed: list[Callable[[str, bytes, Failure], object]] = []
        nodes.on_worker_gone.append(self._forget)
        methods.offer(self.attach, self.exchange, self.add_chores, self.chore_failed, self.cannot_initialize)
        methods.offer(self.lend, self.reclaim, self.count_cpus)
        loop.post(self._keep_alive)

    def attach(self, call: Call, node_id: str, number: int, initialized: int) -> dict[str, Any]:
        assert call.connection
        node = self._dispatcher.nodes.get(node_id)
        if not node or number in node.ended_workers:
            raise Unreachable("this worker's node has not joined")
        worker = node.workers.get(number) or node.workers.setdefault(number, WorkerRecord(node, number))
        if earlier := self._seats.get(worker):
            earlier.connection.stream.close()
        seat = self._seats[worker] = call.connection.user = _Seat(worker, call.connection, initialized)
        call.connection.on_close.append(lambda: self._unpark(seat))
        return self._welcome

    def exchange(self, call: Call, outcomes: list[Outcome], floor: int, received: int, want: int, idle: bool) -> object:
        """Take a worker's outcomes, and answer with its next tasks. One that is idle is parked."""
        assert call.connection
        seat: _Seat = call.connection.user
        now = self._loop.now
        self._dispatcher.report(seat.worker, outcomes, floor, received, now)
        call.connection.uploads.clear()
        seat.call, seat.since = call, now
        if not idle or self._has_chores(seat):
            self._due_answers.append((seat, None if idle else want))  # None: it is free for its chores
        else:
            self._dispatcher.ask(seat.worker, want)
        return LATER

    def answer(self) -> None:
        """Runs at the end of a turn, after the journal: a reply tells the worker that its outcomes are safe."""
        dispatcher, now = self._dispatcher, self._loop.now
        for worker, batch in dispatcher.assignments(now):
            if batch:
                self._send_tasks(self._seats[worker], batch)
            else:
                self._answer_reclaim(worker)
        while self._due_answers:
            seat, want = self._due_answers.pop()
            if not seat.call:
                continue
            if want is None:
                self._send_chores(seat)
            else:
                self._send_tasks(seat, dispatcher.top_up(seat.worker, 0 if self._has_chores(seat) else want, now))

    def wake_for_chores(self) -> None:
        for seat in self._seats.values():
            if seat.worker in seat.worker.node.idle and self._has_chores(seat):
                self._send_chores(seat)

    def add_chores(self, call: Call, kind: str, chores: list[Chore]) -> None:
        self._chores[kind] += [(data, Cargo.find(refs)) for data, refs in chores]
        self.wake_for_chores()

    @property
    def has_finalization(self) -> bool:
        return bool(self._chores["finalize"])

    def chore_failed(self, call: Call, kind: str, data: bytes, described: Any) -> None:
        assert call.connection
        node: NodeRecord = call.connection.user.worker.node
        failure = Failure(*described)._replace(host=node.host, task=_LABELS[kind])
        if kind == "initialize" and not node.leaving:  # another worker there would only fail in the same way
            self._nodes.dismiss(node, ("quit", "an initialization task failed; the server shows how"))
        for action in self.on_chore_failed:
            action(kind, data, failure)

    def cannot_initialize(self, call: Call, reason: str) -> None:
        """From a supervisor whose workers die before they can say that they have failed."""
        assert call.session
        failure = Failure(
            "crashed", "WorkerCrashed", f"failed: {reason}", "", call.session.user.host, _LABELS["initialize"]
        )
        for action in self.on_chore_failed:
            action("initialize", b"", failure)

    def count_cpus(self, call: Call) -> int:
        return self._dispatcher.cpus

    def lend(self, call: Call, node_id: str, number: int) -> None:
        if worker := self.find(node_id, number):
            self._answer_reclaim(worker)  # another of its threads has begun to wait
            self._dispatcher.lend(worker)

    def reclaim(self, call: Call, node_id: str, number: int) -> object:
        if not (worker := self.find(node_id, number)):
            return None
        self._reclaims[worker] = call
        self._dispatcher.reclaim(worker)
        return LATER

    def find(self, node_id: str, number: int) -> WorkerRecord | None:
        node = self._dispatcher.nodes.get(node_id)
        return node.workers.get(number) if node else None

    def _has_chores(self, seat: _Seat) -> bool:
        return seat.worker.node.leaving or seat.initialized < len(self._chores["initialize"])

    def _send_chores(self, seat: _Seat) -> None:
        due = self._chores["initialize"][seat.initialized :]
        seat.initialized += len(due)
        kind, chores = ("initialize", due) if due else ("finalize", self._chores["finalize"])
        self._reply(seat, kind, [(data, cargo.refs) for data, cargo in chores])

    def _send_tasks(self, seat: _Seat, batch: list[TaskEntry]) -> None:
        tasks: list[Assignment] = [
            (e.id, e.count, e.offset, e.data, e.cargo.refs, e.terms[5], e.troubles.attempt, e.note, e.key)
            for e in batch
        ]
        claim = seat.worker.claim
        setting = claim and (claim.cpus, seat.worker.gpus if claim.gpus else None, claim.owner.log_level)
        self._reply(seat, "tasks", (tasks, setting))

    def _reply(self, seat: _Seat, kind: str, contents: Any) -> None:
        if seat.call:
            seat.call.reply((kind, contents, self._loop.now - seat.since))
        self._unpark(seat)

    def _unpark(self, seat: _Seat) -> None:
        seat.call = None
        seat.worker.node.idle.pop(seat.worker, None)

    def _answer_reclaim(self, worker: WorkerRecord) -> None:
        if call := self._reclaims.pop(worker, None):
            call.reply(None)

    def _forget(self, worker: WorkerRecord) -> None:
        self._answer_reclaim(worker)
        if seat := self._seats.pop(worker, None):
            seat.connection.stream.close()

    def _keep_alive(self) -> None:
        """Let parked workers tell a quiet server from a broken link, and retire those left from nested tasks."""
        for node in self._dispatcher.nodes.values():
            needed = workers_needed(node)
            surplus = len(node.workers) - needed
            if surplus > 0:
                self._dispatcher.orders.append((node, ("keep_workers", needed)))
            for worker in list(node.idle):
                if surplus > 0:
                    self._send_chores(self._seats[worker])
                else:
                    self._reply(self._seats[worker], "tasks", ([], None))
                surplus -= 1
        self._loop.call_later(LONGEST_PARK, self._keep_alive)
