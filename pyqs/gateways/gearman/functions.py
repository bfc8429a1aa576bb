"""Gearman's jobs and functions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pyqs.gateways.broker import Job, JobQueue
from pyqs.space.queue import Entry, State

# The lowest goes first. A `NamedTask` may have any priority, and counts towards the level of its sign.
HIGH, NORMAL, LOW = LEVELS = (-1, 0, 1)


def level_of(priority: float) -> int:
    """An index into `LEVELS`."""
    return (priority >= 0) + (priority > 0)


class Client(Protocol):
    """Who waits for a foreground job: a connection, or a `NamedTask`."""

    def report(self, job: "FunctionJob", type: int, data: bytes) -> None:
        """One of the WORK_ packets, with what follows its handle."""


class Worker(Protocol):
    held: dict[bytes, "FunctionJob"]  # by handle

    def wake(self) -> None:
        """A function of the worker's has a job. The worker must leave every function's `sleepers`."""


class FunctionJob(Job):
    __slots__ = ("id", "unique")

    queue: "Function"
    id: int  # its own field, since a job that is requeued gets a new rank

    def __init__(
        self, function: "Function", id: int, priority: float, unique: bytes, reducer: bytes, body: bytes
    ) -> None:
        Entry.__init__(self, function, (priority, id))
        self.id, self.body, self.unique = id, body, unique
        if reducer:
            function.reducers[self] = reducer

    @property
    def background(self) -> bool:
        return self not in self.queue.foreground

    @property
    def reducer(self) -> bytes:
        return self.queue.reducers.get(self, b"")

    @property
    def clients(self) -> Sequence[Client]:
        return self.queue.clients.get(self, ())

    @property
    def losses(self) -> int:
        return self.queue.losses.get(self, 0)

    @property
    def level(self) -> int:
        return level_of(self.rank[0])


@dataclass(slots=True)
class Run:
    worker: Worker | None  # None for a handler
    numerator: int = 0
    denominator: int = 0


class Function(JobQueue[FunctionJob]):
    running: dict[FunctionJob, Run]

    def __init__(self, label: bytes, on_due: Callable[[FunctionJob, State], None]) -> None:
        super().__init__("gearman", label, on_due)
        self.workers: set[Worker] = set()
        self.sleepers: dict[Worker, None] = {}
        # Most waiting jobs have none of these, so they are not fields of the job.
        self.clients: dict[FunctionJob, list[Client]] = {}  # once for each submit
        self.losses: dict[FunctionJob, int] = {}  # of workers
        self.reducers: dict[FunctionJob, bytes] = {}
        self.foreground: set[FunctionJob] = set()  # those that no background submit has joined
        self.uniques: dict[Hashable, FunctionJob] = {}
        self.totals = [0] * len(LEVELS)  # queued or running; Gearman's clients never see a buried job
        self.limits = [0] * len(LEVELS)

    @property
    def has_workers(self) -> bool:
        return bool(self.workers)


def identity(unique: bytes, body: bytes) -> Hashable | None:
    """What a submit must share with a job to be merged into it, or None if it never is."""
    if unique == b"-":
        return (body,) if body else None
    return unique or None
