"""What the server knows of tasks, their owners, nodes and workers."""

import logging
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyqs.space.queue import GONE, Entry, Queue
from pyqs.task import Terms
from pyqs.wire.blobs import Cargo
from pyqs.wire.messages import OWNER_SHIFT, Failure, number_of, task_label


@dataclass(eq=False)
class Owner:
    """Whoever submits tasks and gets their outcomes: a definition, a `Cluster`, a client or a running task."""

    number: int
    keeps_failures: bool = False  # failed tasks stay in the space, buried, so that they can be retried
    parent: "Owner | None" = None  # for a running task, the owner at the top of its family
    depth: int = 0
    log_level: int = logging.WARNING
    busy_workers: int = 0
    last_served: int = 0

    @property
    def base(self) -> int:
        return self.number << OWNER_SHIFT


class Needs(NamedTuple):
    """The name of a lane: a queue of tasks that the same nodes can run."""

    owner: Owner
    group: str | None
    cpus: int
    gpus: int
    avoid: frozenset[str]  # nodes on which they have failed


class Troubles(NamedTuple):
    """What has gone wrong with a task so far. Most tasks share `NO_TROUBLES`."""

    attempt: int = 1
    failures: int = 0
    crashes: int = 0
    failed_on: frozenset[str] = frozenset()
    events: tuple[tuple[float, str, str], ...] = ()  # (time, host, what happened)


NO_TROUBLES = Troubles()


class TaskEntry(Entry):
    """One task, or a run of `count` tasks. See `wire.messages`."""

    __slots__ = (
        *("id", "count", "offset", "data", "cargo", "terms", "note", "key"),
        *("added", "leased", "position", "troubles"),
    )

    def __init__(
        self,
        lane: "Lane",
        task_id: int,
        count: int,
        offset: int,
        data: bytes,
        cargo: Cargo,
        terms: Terms,
        note: str | None,
        key: bytes | None,
        now: float,
    ) -> None:
        self.queue, self.rank = lane, (-terms[0], task_id)
        self.state, self.holder, self.due = GONE, None, None
        self.id, self.count, self.offset, self.data, self.cargo = task_id, count, offset, data, cargo
        self.terms, self.note, self.key = terms, note, key
        self.added = self.leased = now
        self.position = 0  # while leased: its place among all the tasks that its worker has been sent
        self.troubles = NO_TROUBLES

    @property
    def needs(self) -> Needs:
        return needs_of(self.queue)

    @property
    def label(self) -> str:
        return task_label(number_of(self.id), self.note)


Lane = Queue[TaskEntry]


def needs_of(lane: Lane) -> Needs:
    return lane.name  # type: ignore[return-value]


@dataclass(eq=False)
class NodeRecord:
    id: str
    number: int
    host: str
    cpus: int
    gpus: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    pid: int = 0
    workers: dict[int, "WorkerRecord"] = field(default_factory=dict)
    ended_workers: set[int] = field(default_factory=set)
    idle: dict["WorkerRecord", None] = field(default_factory=dict)  # in the order in which they became so
    resuming: deque["WorkerRecord"] = field(default_factory=deque)  # want back the cpus that they lent
    used_cpus: int = 0
    used_gpus: set[str] = field(default_factory=set)
    asleep: bool = False  # by command
    resting: bool = False  # its machine is busy with other people's work
    leaving: bool = False
    set_aside: bool = False
    done: int = 0
    failed: int = 0
    strikes: int = 0

    @property
    def takes_work(self) -> bool:
        return not (self.asleep or self.resting or self.leaving)

    def fits(self, needs: Needs) -> bool:
        in_group = needs.group is None or needs.group in self.groups
        return in_group and needs.cpus <= self.cpus and needs.gpus <= len(self.gpus)


@dataclass(eq=False)
class WorkerRecord:
    node: NodeRecord
    number: int
    held: dict[int, TaskEntry] = field(default_factory=dict)
    claim: Needs | None = None  # the cpus and gpus that it occupies while it holds tasks
    gpus: list[str] = field(default_factory=list)  # those of its latest claim that had any
    lent: bool = False  # its task is waiting for tasks of its own, which may use its cpus
    want: int = 0
    received: int = 0  # the position of the next task that it is sent


class Ended(NamedTuple):
    """The one outcome of a task, or of `entry.count` tasks of a run."""

    entry: TaskEntry
    data: bytes
    cargo: Cargo
    failure: Failure | None
    worker: WorkerRecord | None  # None if it was cancelled, or its result came from the journal


Order = tuple[Any, ...]
"""(name, *arguments), for a node's supervisor."""
