"""Every unfinished task, as an entry in the space, and the moves between its states.

add ──▶ READY ──lease──▶ LEASED ──end──▶ gone (or BURIED, if it failed and may be retried by hand)
          ▲◀───release──────┤
          └── DELAYED ◀─────┘ release, to wait before a retry
"""

import copy
import operator
from collections.abc import Iterable
from typing import Any

from pyqs.server.records import Ended, Lane, Needs, Owner, TaskEntry, Troubles, WorkerRecord, needs_of
from pyqs.space.queue import BURIED, LEASED, State
from pyqs.space.space import Space
from pyqs.wire.blobs import NO_CARGO, Cargo
from pyqs.wire.messages import Failure, Submission

_BURIED_PER_LANE = 10_000
_ready_of = operator.attrgetter("ready")


class Ledger:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.tasks: dict[int, TaskEntry] = {}
        self.lanes: dict[Needs, Lane] = {}
        self.ended: list[Ended] = []  # until the hub has passed them on
        self.has_news = False  # tasks have become ready since idle workers were last offered any
        self.added = self.done = self.failed = self.cancelled = 0

    def add(self, owner: Owner, submissions: Iterable[Submission], now: float) -> None:
        tasks, write, base = self.tasks, self.space.write, owner.base
        last_terms: Any = None
        cargo = NO_CARGO
        for number, count, offset, data, refs, terms, note, key in submissions:
            if terms is not last_terms:
                last_terms = terms
                lane = self._lane(Needs(owner, *terms[1:4], frozenset()))
            if refs is not cargo.refs:
                cargo = Cargo.find(refs)
            task_id = base + number if base else number
            entry = tasks[task_id] = TaskEntry(lane, task_id, count, offset, data, cargo, terms, note, key, now)
            write(entry)
            self.added += count
        self.has_news = True

    def lease(self, entry: TaskEntry, worker: WorkerRecord, now: float) -> None:
        self.space.lease(entry, worker)
        worker.held[entry.id] = entry
        entry.leased, entry.position = now, worker.received
        worker.received += entry.count

    def release(self, entry: TaskEntry, troubles: Troubles | None = None, at: float | None = None) -> None:
        """Put a task back in its place in the queue."""
        self._remove(entry)
        if troubles:
            entry.troubles = troubles
        entry.queue = self._lane(entry.needs._replace(avoid=entry.troubles.failed_on))
        self.space.write(entry, at=at)
        self.has_news = True

    def end(
        self,
        entry: TaskEntry,
        data: bytes,
        cargo: Cargo,
        failure: Failure | None,
        worker: WorkerRecord | None,
    ) -> None:
        self._remove(entry)
        self.ended.append(tuple.__new__(Ended, (entry, data, cargo, failure, worker)))  # `Ended(...)`, in half the time
        if not failure:
            self.done += entry.count
        elif failure.kind == "cancelled":
            self.cancelled += entry.count
        else:
            self.failed += entry.count
            if entry.needs.owner.keeps_failures and len(entry.queue.buried) < _BURIED_PER_LANE:
                self.space.bury(entry)
                return
        del self.tasks[entry.id]

    def cut(self, entry: TaskEntry, count: int) -> TaskEntry:
        """Leave a run with its first `count` tasks, and return the rest as a run in the same state."""
        rest = copy.copy(entry)
        entry.count = count
        rest.id += count
        rest.count -= count
        rest.offset += count
        rest.position += count
        rest.rank, rest.state = (entry.rank[0], rest.id), State.GONE
        self.tasks[rest.id] = rest
        if entry.state is LEASED:
            self.space.lease(rest, entry.holder)
            entry.holder.held[rest.id] = rest
        else:
            self.space.write(rest)
        return rest

    def held_between(self, worker: WorkerRecord, start: float, stop: float) -> list[TaskEntry]:
        """What a worker holds at positions from `start` up to `stop`, with runs cut to fit."""
        found = []
        for entry in list(worker.held.values()):
            if max(start, entry.position) < min(stop, entry.position + entry.count):
                if entry.position < start:
                    entry = self.cut(entry, int(start) - entry.position)
                if entry.position + entry.count > stop:
                    self.cut(entry, int(stop) - entry.position)
                found.append(entry)
        return found

    def unfinished(self, task_id: int) -> TaskEntry | None:
        entry = self.tasks.get(task_id)
        return entry if entry and entry.state is not BURIED else None

    def has_ready(self) -> bool:
        return any(map(_ready_of, self.lanes.values()))

    def drop_empty_lanes(self) -> None:
        for lane in [lane for lane in self.lanes.values() if not len(lane)]:
            del self.lanes[needs_of(lane)]
            self.space.drop_queue(lane)

    def _remove(self, entry: TaskEntry) -> None:
        if entry.state is LEASED:
            del entry.holder.held[entry.id]
        self.space.settle(entry)

    def _lane(self, needs: Needs) -> Lane:
        if needs not in self.lanes:
            self.lanes[needs] = self.space.queue(needs, self._delay_is_over)
        return self.lanes[needs]

    def _delay_is_over(self, entry: TaskEntry, previous: State) -> None:
        self.has_news = True
