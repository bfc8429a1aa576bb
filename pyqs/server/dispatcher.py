"""What happens to tasks when nodes and workers come, report and go. Each task ends exactly once."""

import math
from collections.abc import Iterable, Iterator

from pyqs.server.ledger import Ledger
from pyqs.server.records import NO_TROUBLES, NodeRecord, Order, Owner, TaskEntry, Troubles, WorkerRecord
from pyqs.server.scheduler import Scheduler
from pyqs.space.queue import BURIED
from pyqs.space.space import Space
from pyqs.wire.blobs import NO_CARGO, Cargo
from pyqs.wire.messages import Failure, Outcome

CRASH_RETRIES = 2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 30.0
_STRIKES = 3  # failures in a row, of tasks that succeed elsewhere, before a node is set aside
_EVENTS_KEPT = 20
_CANCELLED = Failure("cancelled", "CancelledError", "was cancelled")


class Dispatcher:
    def __init__(self, space: Space) -> None:
        self.ledger = Ledger(space)
        self.scheduler = Scheduler(self.ledger)
        self.nodes = self.scheduler.nodes
        self.on_hold = False  # no task is handed out
        self.appetite = 0  # how many tasks the workers last asked for, together
        self.orders: list[tuple[NodeRecord, Order]] = []  # for the hub to send
        self.warnings: list[str] = []  # for the hub to show
        self._stirred: dict[NodeRecord, None] = {}  # nodes whose idle workers may now get something

    @property
    def cpus(self) -> int:
        return self.scheduler.cpus

    def has_idle_cpus(self) -> bool:
        return any(node.idle and node.takes_work and node.used_cpus < node.cpus for node in self.nodes.values())

    def node_joined(self, node: NodeRecord) -> None:
        self.nodes[node.id] = node
        self.scheduler.cpus += node.cpus

    def node_lost(self, node: NodeRecord, what: str, now: float) -> None:
        del self.nodes[node.id]
        self.scheduler.cpus -= node.cpus
        for worker in list(node.workers.values()):
            self.worker_lost(worker, f"its node {what}", now)
        self.reconsider()

    def reconsider(self) -> None:
        """Something has changed that may let waiting tasks run: a pause, a hold or a node's state."""
        self.ledger.has_news = True

    def worker_lost(self, worker: WorkerRecord, what: str, now: float) -> None:
        """Its tasks go back, at no cost in retries."""
        for entry in list(worker.held.values()):
            self.ledger.release(entry, _troubles_after(entry, now, worker.node, what))
        self._unclaim(worker)
        node = worker.node
        self.appetite -= worker.want
        node.idle.pop(worker, None)
        if worker in node.resuming:
            node.resuming.remove(worker)
        del node.workers[worker.number]

    def worker_failed(self, worker: WorkerRecord, position: int, failure: Failure, now: float) -> None:
        """A worker died or was killed. Only the task at `position` is blamed; those behind it never began."""
        for entry in self.ledger.held_between(worker, position, position + 1):
            self._fail(entry, b"", NO_CARGO, failure, worker, now)
        self.give_back(worker, position, math.inf)
        self.worker_lost(worker, "its worker died", now)

    def report(self, worker: WorkerRecord, outcomes: Iterable[Outcome], floor: int, received: int, now: float) -> None:
        """A worker's whole state: it still owes outcomes for positions from `floor` up to `received`."""
        if received < worker.received:  # a reply never reached it
            self.give_back(worker, received, math.inf)
        worker.received = received
        self.hand_in(worker, outcomes, now)
        self.give_back(worker, 0, floor)
        if floor == received:  # not before: a cancelled task may still be using the cpus
            self._unclaim(worker)

    def hand_in(self, worker: WorkerRecord, outcomes: Iterable[Outcome], now: float) -> None:
        """The first result for an unfinished task wins, from whomever. A failure counts only from its holder."""
        ledger, node = self.ledger, worker.node
        for task_id, count, data, refs, failure in outcomes:
            entry = ledger.tasks.get(task_id)
            if entry is None or entry.state is BURIED or (failure and entry.holder is not worker):
                continue
            cargo = Cargo.find(refs) if refs else NO_CARGO
            if count < entry.count:
                ledger.cut(entry, count)
            holder = entry.holder
            if failure:
                self._fail(entry, data, cargo, Failure(*failure), worker, now)
                continue
            ledger.end(entry, data, cargo, None, worker)
            node.done += entry.count
            node.strikes = 0
            if entry.troubles is not NO_TROUBLES:
                self._strike(entry, node)
                if holder and holder is not worker and entry.count == 1:
                    self._stop(holder, entry)

    def give_back(self, worker: WorkerRecord, start: float, stop: float) -> None:
        """The worker will send nothing for these positions."""
        if worker.held:
            for entry in self.ledger.held_between(worker, start, stop):
                self.ledger.release(entry)

    def ask(self, worker: WorkerRecord, want: int) -> None:
        """Note what a worker with nothing to do wants. `assignments` will serve it."""
        self.appetite += want - worker.want
        worker.want = want
        worker.node.idle[worker] = None
        self._stirred[worker.node] = None

    def top_up(self, worker: WorkerRecord, want: int, now: float) -> list[TaskEntry]:
        """More for a worker that is still busy, so that a slow link does not leave it waiting."""
        return [] if self.on_hold or want < 1 else self.scheduler.fill(worker, want, now)

    def assignments(self, now: float) -> Iterator[tuple[WorkerRecord, list[TaskEntry]]]:
        """Serve idle workers. An empty batch tells a worker that it has back the cpus that it lent."""
        ledger = self.ledger
        stirred, self._stirred = self._stirred, {}
        for node in stirred:
            while node.resuming and self._reclaim(node.resuming[0]):
                yield node.resuming.popleft(), []
        if self.on_hold:
            return
        nodes: Iterable[NodeRecord] = self.nodes.values() if ledger.has_news else stirred
        ledger.has_news = False
        for node in nodes:
            while node.idle:
                if not ledger.has_ready():
                    return
                worker = next(reversed(node.idle))  # the one whose caches are warmest
                if not (batch := self.scheduler.fill(worker, worker.want, now)):
                    break
                del node.idle[worker]
                yield worker, batch

    def lend(self, worker: WorkerRecord) -> None:
        """A task waits for tasks of its own: they get its cpus, and a worker to run in."""
        if worker in worker.node.resuming:
            worker.node.resuming.remove(worker)
            self._stirred[worker.node] = None
        if worker.claim and not worker.lent:
            node = worker.node
            worker.lent = True
            node.used_cpus -= worker.claim.cpus
            self.orders.append((node, ("keep_workers", workers_needed(node))))
            self._stirred[node] = None

    def reclaim(self, worker: WorkerRecord) -> None:
        worker.node.resuming.append(worker)
        self._stirred[worker.node] = None

    def cancel(self, entry: TaskEntry) -> None:
        self.recall(entry, b"", NO_CARGO, _CANCELLED._replace(task=entry.label))

    def recall(self, entry: TaskEntry, data: bytes, cargo: Cargo, failure: Failure | None = None) -> None:
        """End a task with an outcome that no worker of ours has made, and stop it if it runs."""
        holder = entry.holder
        self.ledger.end(entry, data, cargo, failure, None)
        if holder:
            self._stop(holder, entry)

    def retry(self, entry: TaskEntry) -> None:
        """Give a task that has failed for good a fresh start."""
        self.ledger.failed -= entry.count
        self.ledger.release(entry, Troubles(attempt=entry.troubles.attempt + 1, events=entry.troubles.events))

    def owner_left(self, owner: Owner) -> None:
        if any(needs.owner is owner and len(lane) for needs, lane in self.ledger.lanes.items()):
            for entry in [entry for entry in self.ledger.tasks.values() if entry.needs.owner is owner]:
                self.cancel(entry)

    def _stop(self, worker: WorkerRecord, entry: TaskEntry) -> None:
        self.orders.append((worker.node, ("cancel", worker.number, entry.position, entry.position + entry.count)))

    def _unclaim(self, worker: WorkerRecord) -> None:
        if worker.claim:
            self.scheduler.unclaim(worker)
            self._stirred[worker.node] = None

    def _reclaim(self, worker: WorkerRecord) -> bool:
        if worker.claim and worker.lent:
            if worker.node.used_cpus + worker.claim.cpus > worker.node.cpus:
                return False
            worker.node.used_cpus += worker.claim.cpus
            worker.lent = False
        return True

    def _fail(
        self, entry: TaskEntry, data: bytes, cargo: Cargo, failure: Failure, worker: WorkerRecord, now: float
    ) -> None:
        node = worker.node
        node.failed += 1
        what = failure.message if failure.kind in ("crashed", "timeout") else failure.summary
        troubles = _troubles_after(entry, now, node, what)._replace(failed_on=entry.troubles.failed_on | {node.id})
        untried = entry.needs._replace(avoid=troubles.failed_on)
        if failure.kind == "unloadable" and self.scheduler.better_node_exists(untried):
            self.ledger.release(entry, troubles)  # it never began, so another node may have a free try
        elif failure.kind == "crashed" and troubles.crashes < CRASH_RETRIES:
            self.ledger.release(entry, troubles._replace(crashes=troubles.crashes + 1))
        elif failure.kind != "crashed" and troubles.failures < entry.terms[4]:
            backoff = min(_FIRST_BACKOFF * 2 ** min(troubles.failures, 20), _LONGEST_BACKOFF)
            self.ledger.release(entry, troubles._replace(failures=troubles.failures + 1), at=now + backoff)
        else:
            self.ledger.end(entry, data, cargo, failure._replace(host=node.host, task=entry.label), worker)

    def _strike(self, entry: TaskEntry, winner: NodeRecord) -> None:
        """Set aside a node that keeps failing what succeeds elsewhere. Flaky tasks fail everywhere alike."""
        for node in filter(None, map(self.nodes.get, entry.troubles.failed_on)):
            if node is not winner and not node.set_aside and _failure_rate(node) > 2 * _failure_rate(winner):
                node.strikes += 1
                if node.strikes >= _STRIKES:
                    node.set_aside = True
                    self.warnings.append(
                        f"node {node.number} on {node.host} is set aside: it fails tasks that succeed elsewhere "
                        f"({entry.troubles.events[-1][2]}); `pyqs-manage signal node-wake {node.number}` recalls it"
                    )


def workers_needed(node: NodeRecord) -> int:
    return node.cpus + sum(worker.lent for worker in node.workers.values())


def _troubles_after(entry: TaskEntry, now: float, node: NodeRecord, what: str) -> Troubles:
    events = (*entry.troubles.events, (now, node.host, what))[-_EVENTS_KEPT:]
    return entry.troubles._replace(attempt=entry.troubles.attempt + 1, events=events)


def _failure_rate(node: NodeRecord) -> float:
    return node.failed / max(1, node.failed + node.done)
