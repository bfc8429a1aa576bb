"""Beanstalk's jobs and tubes."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from pyqs.gateways.broker import Job, JobQueue
from pyqs.space.queue import Entry, Rank, State
from pyqs.wire.loop import Timer

URGENT_BELOW = 1024


@dataclass(slots=True)
class History:
    reserves: int = 0
    timeouts: int = 0
    releases: int = 0
    buries: int = 0
    kicks: int = 0


class TubeJob(Job):
    __slots__ = ("created", "delay", "past", "ttr")

    queue: "Tube"

    def __init__(
        self, tube: "Tube", id: int, priority: float, delay: int, ttr: int, body: bytes, created: float
    ) -> None:
        Entry.__init__(self, tube, (priority, id))
        self.body, self.delay, self.ttr, self.created = body, delay, ttr, created
        self.past: History | None = None  # a job that has only waited has none, which saves memory

    def history(self) -> History:
        if self.past is None:
            self.past = History()
        return self.past


class Worker(Protocol):
    reserved: dict[int, TubeJob]

    def job_arrived(self) -> None:
        """A watched tube has a job. The worker must leave every tube's `waiting`."""


class Tube(JobQueue[TubeJob]):
    running: dict[TubeJob, Worker | None]  # None for a handler

    def __init__(self, label: bytes, on_due: Callable[[TubeJob, State], None]) -> None:
        super().__init__("beanstalk", label, on_due)
        self.waiting: OrderedDict[Worker, None] = OrderedDict()
        self.users = self.watchers = 0
        self.urgent = self.total_jobs = self.deletes = self.pauses = 0
        self.pause_seconds = 0
        self.pause_ends = 0.0
        self.pause_timer: Timer | None = None
        self._by_due: list[tuple[float, Rank]] = []  # a heap; what is no longer delayed is skipped

    @property
    def has_workers(self) -> bool:
        return self.watchers > 0

    def note_delay(self, job: TubeJob, due: float) -> None:
        if len(self._by_due) > 2 * len(self.delayed) + 1024:
            self._by_due = sorted((other.due, rank) for rank, other in self.delayed.items() if other.due)
        heapq.heappush(self._by_due, (due, job.rank))

    def soonest(self) -> TubeJob | None:
        """The delayed job that is due first."""
        while self._by_due:
            due, rank = self._by_due[0]
            if (job := self.delayed.get(rank)) and job.due == due:
                return job
            heapq.heappop(self._by_due)
        return None

    def longest_buried(self) -> TubeJob | None:
        return next(iter(self.buried.values()), None)


class Roster:
    """A set of tubes in beanstalkd's order: as they came, with the last one filling any gap."""

    def __init__(self) -> None:
        self.tubes: list[Tube] = []
        self._places: dict[bytes, int] = {}

    def get(self, label: bytes) -> Tube | None:
        return self.tubes[self._places[label]] if label in self._places else None

    def add(self, tube: Tube) -> None:
        self._places[tube.label] = len(self.tubes)
        self.tubes.append(tube)

    def remove(self, tube: Tube) -> None:
        place, last = self._places.pop(tube.label), self.tubes.pop()
        if last is not tube:
            self.tubes[place] = last
            self._places[last.label] = place

    def labels(self) -> Iterator[bytes]:
        return (tube.label for tube in self.tubes)
