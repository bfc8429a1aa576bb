"""The one place where work waits, with priorities, delays and leases.

A take is a lease: the entry stays in the space until its holder settles it, so a lost reply or a
dead taker loses nothing.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from pyqs.space.queue import BURIED, DELAYED, GONE, LEASED, READY, E, Entry, Queue, Rank, State

WHEN_DUE = {
    DELAYED: READY,  # its delay is over
    LEASED: READY,  # its lease has lapsed
    READY: GONE,  # its time to live has passed
}


class Space:
    def __init__(self) -> None:
        self.queues: dict[Hashable, Queue[Any]] = {}
        self._alarms: list[tuple[float, int, Entry]] = []
        self._alarm_numbers = itertools.count()
        self._timed = 0

    def queue(self, name: Hashable, on_due: Callable[[E, State], None]) -> Queue[E]:
        """The queue of that name, made if need be. Names start with their user's kind, so none clash."""
        if name not in self.queues:
            self.queues[name] = Queue(name, on_due)
        return self.queues[name]

    def drop_queue(self, queue: Queue[Any]) -> None:
        del self.queues[queue.name]

    def write(
        self, entry: Entry, *, rank: Rank | None = None, at: float | None = None, expires: float | None = None
    ) -> None:
        """Make an entry ready, now or `at` a later time. One that was here before regains its place."""
        if entry.state is not GONE:
            self.settle(entry)
        if rank is not None:
            entry.rank = rank
        if at is None:
            entry.state = READY
            entry.queue.push(entry)
            if expires is not None:
                self._set_alarm(entry, expires)
        else:
            entry.state = DELAYED
            entry.queue.delayed[entry.rank] = entry
            self._set_alarm(entry, at)

    def lease(self, entry: Entry, holder: object, until: float | None = None) -> None:
        """Lend an entry, in any state, to `holder`. Leasing it again moves the deadline."""
        self.settle(entry)
        entry.state = LEASED
        entry.holder = holder
        entry.queue.leased += 1
        if until is not None:
            self._set_alarm(entry, until)

    def bury(self, entry: Entry, *, rank: Rank | None = None) -> None:
        """Set an entry aside until somebody writes it again."""
        self.settle(entry)
        if rank is not None:
            entry.rank = rank
        entry.state = BURIED
        entry.queue.buried[entry.rank] = entry

    def settle(self, entry: Entry) -> None:
        """Remove an entry, whatever its state."""
        state = entry.state
        if state is READY:
            del entry.queue.ready[entry.rank]
        elif state is LEASED:
            entry.queue.leased -= 1
            entry.holder = None
        elif state is DELAYED:
            del entry.queue.delayed[entry.rank]
        elif state is BURIED:
            del entry.queue.buried[entry.rank]
        entry.state = GONE
        if entry.due is not None:
            entry.due = None
            self._timed -= 1

    def next_due(self) -> float | None:
        """When `advance` may next have something to do."""
        return self._alarms[0][0] if self._alarms else None

    def advance(self, now: float) -> None:
        """Move on every entry whose time has come, and tell its queue's owner."""
        while self._alarms and self._alarms[0][0] <= now:
            due, _, entry = heapq.heappop(self._alarms)
            if entry.due != due:
                continue
            previous = entry.state
            self.settle(entry)
            if WHEN_DUE[previous] is READY:
                self.write(entry)
            entry.queue.on_due(entry, previous)

    def _set_alarm(self, entry: Entry, due: float) -> None:
        # Alarms that no longer apply stay on the heap, and would keep settled entries in memory.
        if len(self._alarms) > 2 * self._timed + 1024:
            self._alarms = list({id(a[2]): a for a in self._alarms if a[2].due == a[0]}.values())
            heapq.heapify(self._alarms)
        entry.due = due
        self._timed += 1
        heapq.heappush(self._alarms, (due, next(self._alarm_numbers), entry))
