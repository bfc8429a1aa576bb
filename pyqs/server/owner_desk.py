"""The calls that owners of tasks make, and the notices that they get."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyqs.errors import Refused
from pyqs.server.dispatcher import Dispatcher
from pyqs.server.node_desk import NodeDesk
from pyqs.server.records import NO_TROUBLES, Ended, Owner, TaskEntry, WorkerRecord
from pyqs.server.worker_desk import WorkerDesk
from pyqs.space.queue import BURIED, LEASED
from pyqs.wire.blobs import Blob
from pyqs.wire.endpoint import LATER, Call, Methods
from pyqs.wire.loop import Loop
from pyqs.wire.messages import OWNER_SHIFT, Delivery, Failure, Output, Submission, number_of
from pyqs.wire.session import Session

log = logging.getLogger("pyqs")

_TAKE_BACK_SECONDS = 1.0
_DELIVERY_BYTES = 8 * 1024 * 1024


@dataclass(eq=False)
class _Seat:
    owner: Owner
    session: Session
    worker: WorkerRecord | None  # where it runs, if it is a task
    submitted: int = 0  # the number of its latest task
    watching: bool = False
    last_report: tuple[Any, ...] = ()


@dataclass(eq=False)
class _Withdrawal:
    """A `withdraw` that waits to hear which of its tasks the workers have not begun."""

    call: Call
    spans: list[tuple[int, int]]
    awaited: set[WorkerRecord] = field(default_factory=set)
    count: int = 0


class OwnerDesk:
    def __init__(
        self, loop: Loop, methods: Methods, dispatcher: Dispatcher, nodes: NodeDesk, workers: WorkerDesk
    ) -> None:
        self._loop, self._dispatcher, self._workers = loop, dispatcher, workers
        self._ledger = dispatcher.ledger
        self._seats: dict[int, _Seat] = {}
        self._numbers = itertools.count()
        self._withdrawals: list[_Withdrawal] = []
        self._chore_failures: set[tuple[str, str]] = set()
        self.on_submitted: list[Callable[[Owner, list[Submission]], object]] = []
        nodes.on_taken_back.append(self._go_on_withdrawing)
        nodes.on_worker_gone.append(self._worker_gone)
        workers.on_chore_failed.append(self._chore_failed)
        methods.offer(self.own, self.submit, self.withdraw, self.cancel, self.is_running, self.watch)
        methods.offer(self.set_log_level, self.output)

    def own(self, call: Call, keeps_failures: bool, inside: tuple[str, int] | None) -> None:
        assert call.session
        owner = Owner(next(self._numbers), keeps_failures)
        worker = self._workers.find(*inside) if inside else None
        self._seats[owner.number] = call.session.user = _Seat(owner, call.session, worker)
        call.session.may_be_silent = True
        call.session.on_end.append(lambda _: self._leave(owner))

    def submit(self, call: Call, submissions: list[Submission]) -> None:
        seat = self._seat(call)
        if seat.worker and (claim := seat.worker.claim):
            seat.owner.parent = claim.owner.parent or claim.owner
            seat.owner.depth = claim.owner.depth + 1
        seat.submitted = submissions[-1][0]
        self._ledger.add(seat.owner, submissions, self._loop.now)
        for action in self.on_submitted:
            action(seat.owner, submissions)

    def withdraw(self, call: Call, spans: list[tuple[int, int]]) -> object:
        """Cancel those of the tasks, given as (first number, count), that have never begun. Answers how many."""
        withdrawal = _Withdrawal(call, spans)
        for worker in self._withdraw_waiting(withdrawal):
            withdrawal.awaited.add(worker)
            self._dispatcher.orders.append((worker.node, ("take_back", worker.number)))
        if not withdrawal.awaited:
            return withdrawal.count
        self._withdrawals.append(withdrawal)
        self._loop.call_later(_TAKE_BACK_SECONDS, lambda: self._answer(withdrawal))
        return LATER

    def cancel(self, call: Call, spans: list[tuple[int, int]]) -> int:
        entries = self._entries(call, spans)
        for entry in entries:
            self._dispatcher.cancel(entry)
        return len(entries)

    def is_running(self, call: Call, number: int) -> bool:
        return any(entry.state is LEASED for entry in self._entries(call, [(number, 1)]))

    def watch(self, call: Call) -> None:
        """Ask for "demand" notices: (latest number seen, tasks waiting, workers' appetite, whether any idles)."""
        self._seat(call).watching = True

    def set_log_level(self, call: Call, level: int) -> None:
        self._seat(call).owner.log_level = level

    def output(self, call: Call, host: str, records: list[Output]) -> None:
        for owner_number, group in itertools.groupby(records, lambda record: record[0] >> OWNER_SHIFT):
            if seat := self._seats.get(owner_number):
                seat = self._seats.get((seat.owner.parent or seat.owner).number, seat)
                seat.session.send("output", host, [(number_of(task), *rest) for task, *rest in group])

    def reopen(self, entry: TaskEntry) -> None:
        """Run again a task that has failed for good. Its owner is to expect another outcome."""
        self._seats[entry.needs.owner.number].session.send("reopened", number_of(entry.id))
        self._dispatcher.retry(entry)

    def deliver(self, ended: list[Ended]) -> None:
        owner_number, size = -1, 0
        deliveries: list[Delivery] = []
        cargo: list[Blob] = []
        for entry, data, needed, failure, _ in ended:
            if entry.id >> OWNER_SHIFT != owner_number or size > _DELIVERY_BYTES:
                self._send_outcomes(owner_number, deliveries, cargo)
                owner_number, size, deliveries, cargo = entry.id >> OWNER_SHIFT, 0, [], []
                base = owner_number << OWNER_SHIFT
            offset = entry.offset
            number = entry.id - base - offset if offset > 0 else entry.id - base
            deliveries.append((number, offset, entry.count, data, failure and tuple(failure)))
            size += len(data)
            cargo += needed.blobs
        self._send_outcomes(owner_number, deliveries, cargo)

    def report_demand(self) -> None:
        dispatcher = self._dispatcher
        for seat in self._seats.values():
            if seat.watching:
                lanes = [lane for needs, lane in self._ledger.lanes.items() if needs.owner is seat.owner]
                waiting = sum(len(lane.ready) + len(lane.delayed) for lane in lanes)
                idle = waiting > 0 and dispatcher.has_idle_cpus()
                report = (seat.submitted, waiting, max(dispatcher.appetite, dispatcher.cpus), idle)
                if report != seat.last_report:
                    seat.last_report = report
                    seat.session.send("demand", *report)

    def warn(self, text: str, owner: Owner | None = None) -> None:
        """Show a warning here, and to a client in another process if it concerns that client's tasks."""
        log.warning("%s", text)
        seat = self._seats.get((owner.parent or owner).number) if owner else None
        if seat and seat.session.is_remote:
            seat.session.send("warning", text)

    def is_doomed(self, call: Call) -> bool:
        """Whether the caller is a cancelled task, which lives on until its supervisor has heard."""
        worker = call.session.user.worker if call.session and isinstance(call.session.user, _Seat) else None
        return bool(worker and worker.claim and not worker.held)

    def end_all(self) -> None:
        for seat in list(self._seats.values()):
            seat.session.end("shut down")

    def _send_outcomes(self, owner_number: int, deliveries: list[Delivery], cargo: list[Blob]) -> None:
        if deliveries and (seat := self._seats.get(owner_number)):
            seat.session.send("outcomes", deliveries, cargo=cargo)

    def _withdraw_waiting(self, withdrawal: _Withdrawal) -> set[WorkerRecord]:
        """Returns the workers that hold the rest."""
        holders = set()
        for entry in self._entries(withdrawal.call, withdrawal.spans):
            if entry.state is LEASED:
                holders.add(entry.holder)
            elif entry.troubles is NO_TROUBLES:
                withdrawal.count += entry.count
                self._dispatcher.cancel(entry)
        return holders

    def _go_on_withdrawing(self, worker: WorkerRecord) -> None:
        for withdrawal in [each for each in self._withdrawals if worker in each.awaited]:
            withdrawal.awaited.remove(worker)
            self._withdraw_waiting(withdrawal)
            if not withdrawal.awaited:
                self._answer(withdrawal)

    def _answer(self, withdrawal: _Withdrawal) -> None:
        if withdrawal in self._withdrawals:
            self._withdrawals.remove(withdrawal)
            withdrawal.call.reply(withdrawal.count)

    def _entries(self, call: Call, spans: list[tuple[int, int]]) -> list[TaskEntry]:
        base, tasks = self._seat(call).owner.base, self._ledger.tasks
        ids = itertools.chain.from_iterable(range(base + first, base + first + count) for first, count in spans)
        return [entry for entry in filter(None, map(tasks.get, ids)) if entry.state is not BURIED]

    def _chore_failed(self, kind: str, data: bytes, failure: Failure) -> None:
        if (kind, failure.summary) not in self._chore_failures and (seat := self._seats.get(0)):
            self._chore_failures.add((kind, failure.summary))
            seat.session.send("chore_failed", kind, data, tuple(failure))

    def _worker_gone(self, worker: WorkerRecord) -> None:
        self._go_on_withdrawing(worker)
        for seat in [seat for seat in self._seats.values() if seat.worker is worker]:
            seat.session.end("its worker is gone")

    def _leave(self, owner: Owner) -> None:
        del self._seats[owner.number]
        self._dispatcher.owner_left(owner)

    def _seat(self, call: Call) -> _Seat:
        if not call.session or not isinstance(call.session.user, _Seat):
            raise Refused("only an owner of tasks may do this")
        return call.session.user
