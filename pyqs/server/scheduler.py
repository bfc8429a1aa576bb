"""Which tasks a worker gets next: priorities, groups, fair shares, cpus and gpus."""

import heapq
import itertools
import math
from typing import Any

from pyqs.server.ledger import Ledger
from pyqs.server.records import Lane, Needs, NodeRecord, TaskEntry, WorkerRecord, needs_of

_BATCH_BYTES = 1024 * 1024


def queue_name(needs: Needs) -> str:
    """What users call the lanes of one group."""
    return f"group:{needs.group}" if needs.group else "tasks"


class Scheduler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.nodes: dict[str, NodeRecord] = {}
        self.cpus = 0
        self.paused: set[str] = set()  # queue names
        self._turns = itertools.count(1)

    def fill(self, worker: WorkerRecord, want: int, now: float) -> list[TaskEntry]:
        """Lease up to `want` tasks, all of one owner and one width."""
        node = worker.node
        if not node.takes_work or node.resuming or worker.lent:
            return []
        lanes = [lane for needs, lane in self._ledger.lanes.items() if lane.ready and self._may_run(node, needs)]
        if len(lanes) > 1:
            lanes.sort(key=_urgency)
        if not (needs := self._first_that_fits(worker, lanes)):
            return []
        if not worker.claim:
            self._claim(worker, needs)
        (needs.owner.parent or needs.owner).last_served = next(self._turns)
        return self._lease(worker, want, [lane for lane in lanes if _alike(needs_of(lane), needs)], now)

    def unclaim(self, worker: WorkerRecord) -> None:
        """Free the cpus and gpus of a worker that holds nothing any more."""
        if claim := worker.claim:
            node = worker.node
            node.used_cpus -= 0 if worker.lent else claim.cpus
            if claim.gpus:
                node.used_gpus.difference_update(worker.gpus)
            (claim.owner.parent or claim.owner).busy_workers -= 1
            worker.claim, worker.lent = None, False

    def better_node_exists(self, needs: Needs) -> bool:
        """Whether some node could run these tasks that is neither avoided by them nor set aside."""
        return any(
            node.fits(needs) and node.takes_work and not node.set_aside and node.id not in needs.avoid
            for node in self.nodes.values()
        )

    def obstacle(self, needs: Needs) -> str | None:
        """Why these tasks cannot run on the nodes that there are, however long they wait."""
        if not self.nodes:
            return "no node is connected"
        if any(node.fits(needs) for node in self.nodes.values()):
            return None
        if needs.group and not any(needs.group in node.groups for node in self.nodes.values()):
            return f"no node is in the group {needs.group!r}"
        among = f" in the group {needs.group!r}" if needs.group else ""
        return f"no node{among} has {needs.cpus} cpus" + (f" and {needs.gpus} gpus" if needs.gpus else "")

    def _may_run(self, node: NodeRecord, needs: Needs) -> bool:
        if not node.fits(needs) or (self.paused and queue_name(needs) in self.paused):
            return False
        return not ((node.set_aside or node.id in needs.avoid) and self.better_node_exists(needs))

    def _first_that_fits(self, worker: WorkerRecord, lanes: list[Lane]) -> Needs | None:
        """Nothing overtakes a task for a resource that it is waiting for, so wide tasks do not starve."""
        node = worker.node
        free_gpus = len(node.gpus) - len(node.used_gpus)
        for lane in lanes:
            needs = needs_of(lane)
            if worker.claim and _alike(worker.claim, needs):
                return needs
            if needs.gpus > free_gpus:
                free_gpus = 0
                continue
            return needs if not worker.claim and node.used_cpus + needs.cpus <= node.cpus else None
        return None

    def _claim(self, worker: WorkerRecord, needs: Needs) -> None:
        node = worker.node
        worker.claim = needs
        node.used_cpus += needs.cpus
        (needs.owner.parent or needs.owner).busy_workers += 1
        if needs.gpus:
            # A process that has used CUDA cannot change devices, so it keeps its own where it can.
            free = [gpu for gpu in node.gpus if gpu not in node.used_gpus]
            worker.gpus = sorted(sorted(free, key=lambda gpu: gpu not in worker.gpus)[: needs.gpus])
            node.used_gpus.update(worker.gpus)

    def _lease(self, worker: WorkerRecord, want: int, lanes: list[Lane], now: float) -> list[TaskEntry]:
        ledger = self._ledger
        room, size = self._share(want, lanes), 0
        batch = []
        first = lanes[0].first if len(lanes) == 1 else _Merged(lanes).first
        while room > 0 and size < _BATCH_BYTES and (entry := first()):
            if entry.count > room:
                ledger.cut(entry, room)
            ledger.lease(entry, worker, now)
            batch.append(entry)
            room -= entry.count
            size += len(entry.data)
        return batch

    def _share(self, want: int, lanes: list[Lane]) -> int:
        """When little is left, each worker gets its part of it: the last tasks may be the slow ones."""
        waiting, enough = 0, want * self.cpus
        for lane in lanes:
            few = len(lane.ready) < 64  # only then is it cheap to look inside runs
            waiting += sum(entry.count for entry in lane.ready.values()) if few else _estimate(lane)
        return want if waiting >= enough else math.ceil(waiting / self.cpus)


def _estimate(lane: Lane) -> int:
    return len(lane.ready) * next(reversed(lane.ready.values())).count


def _urgency(lane: Lane) -> tuple[Any, ...]:
    """Children before their parents' peers; then priority; then the owner with the least; then age."""
    first, owner = lane.first(), needs_of(lane).owner
    account = owner.parent or owner
    assert first
    return -owner.depth, first.rank[0], account.busy_workers, account.last_served, first.rank[1]


class _Merged:
    """Several lanes read as one, for as long as only their first entries are taken."""

    def __init__(self, lanes: list[Lane]) -> None:
        self._heads = sorted((entry.rank, index, lane) for index, lane in enumerate(lanes) if (entry := lane.first()))

    def first(self) -> TaskEntry | None:
        while self._heads:
            rank, index, lane = self._heads[0]
            if not (entry := lane.first()):
                heapq.heappop(self._heads)
            elif entry.rank == rank:
                return entry
            else:
                heapq.heapreplace(self._heads, (entry.rank, index, lane))
        return None


def _alike(one: Needs, other: Needs) -> bool:
    return one.owner is other.owner and one.cpus == other.cpus and one.gpus == other.gpus
