"""What the two protocols share: numbered jobs in named queues, and the operations off the wire."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from pyqs.gateways.index import Index
from pyqs.space.queue import BURIED, DELAYED, GONE, Entry, Queue, Rank, State
from pyqs.space.space import Space
from pyqs.wire.loop import Timer


class Clock(Protocol):
    """All that the rules need of the event loop."""

    now: float

    def call_at(self, when: float, action: Callable[[], object]) -> Timer: ...


class Job(Entry):
    """A million of these must fit in 400 MB, so think before adding a field."""

    __slots__ = ("body",)

    body: bytes

    @property
    def id(self) -> int:
        return self.rank[1]


J = TypeVar("J", bound=Job)


def printable(data: bytes) -> str:
    """A client's bytes as text that is safe on a terminal."""
    text = data.decode(errors="backslashreplace")
    return text if text.isprintable() else repr(text)[1:-1]


class JobQueue(Queue[J], ABC):
    """A beanstalk tube or a Gearman function."""

    def __init__(self, protocol: str, label: bytes, on_due: Callable[[J, State], None]) -> None:
        super().__init__((protocol, label), on_due)
        self.label, self.title = label, f"{protocol}:{printable(label)}"
        self.handled = False  # by `server.handle`
        self.running: dict[J, Any] = {}  # each leased job, with what its protocol knows of the run

    @property
    @abstractmethod
    def has_workers(self) -> bool:
        """Outside ones, that is."""


Q = TypeVar("Q", bound=JobQueue[Any])


class Burial(NamedTuple):
    order: int
    reason: str | None  # a handler's traceback, say


class Row(NamedTuple):
    """A job as the journal keeps it. A lease is left out, since it ends with the server."""

    id: int
    queue: bytes
    priority: float
    due: float | None  # Unix time, if it is delayed
    burial: int | None
    reason: str | None
    body: bytes
    details: tuple[Any, ...]


class Broker(ABC, Generic[J, Q]):
    PROTOCOL: ClassVar[str]
    DETAILS: ClassVar[tuple[str, ...]]  # the journal's columns for `Row.details`

    def __init__(self, space: Space, clock: Clock, max_job_size: int) -> None:
        self.space, self.clock, self.max_job_size = space, clock, max_job_size
        self.queues: dict[bytes, Q] = {}
        self.jobs: Index[J] = Index()
        self.burials: dict[int, Burial] = {}
        self.last_id = 0
        self.handle_prefix = b""  # what clients see before an id; it is journalled, as a host's name may change
        self.changed: dict[int, J] = {}  # what the journal must have before any reply leaves
        self.draining = False
        self.journalled = self.journal_failing = False
        self._last_burial = 0

    def open_queue(self, label: bytes) -> Q:
        queue = self.queues.get(label)
        if queue is None:
            queue = self.queues[label] = self._make_queue(label)
            self.space.queues[queue.name] = queue
        return queue

    def drop_queue(self, queue: Q) -> None:
        del self.queues[queue.label]
        self.space.drop_queue(queue)

    def set_paused(self, queue: Q, paused: bool) -> None:
        queue.paused = paused
        self.offer(queue)

    def row(self, job: J) -> Row | None:
        """What to keep of a job, or None if it has ended."""
        state = job.state
        if state is GONE:
            return None
        due = self.unix_time(job.due) if job.due is not None and state is DELAYED else None
        order, reason = self.burials[job.id] if state is BURIED else (None, None)
        queue: Any = job.queue
        return Row(job.id, queue.label, job.rank[0], due, order, reason, job.body, self._details(job))

    def restore(self, rows: Iterable[Row], last_id: int) -> None:
        """Take back what a journal holds. Buried jobs must come in the order of their burial."""
        for row in rows:
            job = self._restore(row, None if row.due is None else self.clock_time(row.due))
            if row.burial is not None:
                self.bury(job, reason=row.reason)
                self.burials[job.id] = Burial(row.burial, row.reason)
                self._last_burial = row.burial
            last_id = max(last_id, row.id)
            self.changed.clear()
        self.last_id = last_id

    def unix_time(self, when: float) -> float:
        return when - time.monotonic() + time.time()

    def clock_time(self, unix_time: float) -> float:
        return unix_time - time.time() + time.monotonic()

    def _set_aside(self, job: J, reason: str | None, rank: Rank | None = None) -> None:
        self.space.bury(job, rank=rank)
        self._last_burial += 1
        self.burials[job.id] = Burial(self._last_burial, reason)

    def awaits_result(self, job: J) -> bool:
        return False

    @abstractmethod
    def offer(self, queue: Q) -> None:
        """Let waiting workers know of the queue's ready jobs."""

    @abstractmethod
    def lend(self, job: J) -> None:
        """Lease a ready job to a handler, with no deadline."""

    @abstractmethod
    def complete(self, job: J, result: bytes) -> None:
        """A handler has done the job."""

    @abstractmethod
    def fail(self, job: J, summary: str, traceback: str) -> None:
        """A handler has raised. Only the summary may be shown to a client."""

    @abstractmethod
    def bury(self, job: J, *, reason: str | None) -> None:
        """Set a job aside until somebody retries or cancels it."""

    @abstractmethod
    def retry(self, job: J) -> None:
        """Make a buried job ready."""

    @abstractmethod
    def cancel(self, job: J) -> None:
        """Remove a job, whatever its state."""

    @abstractmethod
    def _make_queue(self, label: bytes) -> Q: ...

    @abstractmethod
    def _details(self, job: J) -> tuple[Any, ...]: ...

    @abstractmethod
    def _restore(self, row: Row, at: float | None) -> J:
        """Put the row's job in the space, ready or delayed until `at`."""
