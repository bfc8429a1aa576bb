"""Entries, and the ordered queues that hold them."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any, Generic, TypeVar

Rank = tuple[float, int]
"""(priority, serial number). The lowest goes first, and no two entries of a queue share one."""


class State(Enum):
    READY = "ready"
    DELAYED = "delayed"
    LEASED = "leased"
    BURIED = "buried"
    GONE = "gone"


READY, DELAYED, LEASED, BURIED, GONE = State


class Entry:
    """One tuple in the space. Tasks, users' tuples and gateway jobs add their own fields."""

    __slots__ = ("due", "holder", "queue", "rank", "state")

    def __init__(self, queue: "Queue[Any]", rank: Rank) -> None:
        self.queue = queue
        self.rank = rank
        self.state = GONE
        self.holder: Any = None
        self.due: float | None = None  # when its delay, its lease or its life ends


E = TypeVar("E", bound=Entry)


class Queue(Generic[E]):
    """Entries that the same takers want. Only `Space` changes their state."""

    def __init__(self, name: Hashable, on_due: Callable[[E, State], None]) -> None:
        self.name = name
        self.on_due = on_due  # told of an entry that time has moved on, and of the state that it left
        self.paused = False
        self.ready: dict[Rank, E] = {}
        self.delayed: dict[Rank, E] = {}
        self.buried: OrderedDict[Rank, E] = OrderedDict()
        self.leased = 0
        # Most entries arrive in order and cost O(1); the rest go on a heap. A rank that is no
        # longer in `ready` is skipped when it comes up.
        self._in_order: deque[Rank] = deque()
        self._out_of_order: list[Rank] = []

    def __len__(self) -> int:
        return len(self.ready) + len(self.delayed) + len(self.buried) + self.leased

    def first(self) -> E | None:
        """The ready entry with the lowest rank, whether or not the queue is paused."""
        ready, line, heap = self.ready, self._in_order, self._out_of_order
        while line and line[0] not in ready:
            line.popleft()
        while heap and heap[0] not in ready:
            heapq.heappop(heap)
        if heap and (not line or heap[0] < line[0]):
            return ready[heap[0]]
        return ready[line[0]] if line else None

    def push(self, entry: E) -> None:
        ready, line, rank = self.ready, self._in_order, entry.rank
        if len(line) + len(self._out_of_order) > 2 * len(ready) + 1024:
            line = self._in_order = deque(sorted(ready))
            self._out_of_order = []
        ready[rank] = entry
        if not line or rank > line[-1]:
            line.append(rank)
        else:
            heapq.heappush(self._out_of_order, rank)
