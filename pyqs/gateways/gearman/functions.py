"""Gearman's jobs and functions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from pyqs.gateways.broker import Job, JobQueue
from pyqs.space.queue import Entry, State

HIGH, NORMAL, LOW = LEVELS = range(3)


class Client(Protocol):
    """Who waits for a foreground job: a connection, or a `NamedTask`."""

    def report(self, job: "FunctionJob", type: int, data: bytes) -> None:
        """One of the WORK_ packets, with what follows its handle."""


class Worker(Protocol):
    held: dict[bytes, "FunctionJob"]  # by handle

    def wake(self) -> None:
        """A function of the worker's has a job. The worker must leave every function's `sleepers`."""


class FunctionJob(Job):
    __slots__ = ("background", "clients", "losses", "reducer", "unique")

    queue: "Function"

    def __init__(
        self, function: "Function", id: int, level: float, unique: bytes, reducer: bytes, body: bytes
    ) -> None:
        Entry.__init__(self, function, (level, id))
        self.id, self.body, self.unique, self.reducer = id, body, unique, reducer
        self.background = False
        self.clients: list[Client] | None = None  # once for each submit
        self.losses = 0

    @property
    def level(self) -> int:
        return int(self.rank[0])


@dataclass(slots=True)
class Run:
    worker: Worker | None  # None for a handler
    numerator: int = 0
    denominator: int = 0


class Function(JobQueue[FunctionJob]):
    def __init__(self, label: bytes, on_due: Callable[[FunctionJob, State], None]) -> None:
        super().__init__("gearman", label, on_due)
        self.workers: set[Worker] = set()
        self.sleepers: dict[Worker, None] = {}
        self.running: dict[FunctionJob, Run] = {}
        self.uniques: dict[Hashable, FunctionJob] = {}
        self.totals = [0] * len(LEVELS)  # queued or running; Gearman's clients never see a buried job
        self.limits = [0] * len(LEVELS)


def identity(unique: bytes, body: bytes) -> Hashable | None:
    """What a submit must share with a job to be merged into it, or None if it never is."""
    if unique == b"-":
        return (body,) if body else None
    return unique or None
