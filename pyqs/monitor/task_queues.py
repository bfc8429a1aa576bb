"""pyqs's own tasks as named queues: one for each group, and one for the rest."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from pyqs.monitor.outcomes import Outcomes
from pyqs.server.hub import Hub
from pyqs.server.keeper import Action, QueueSummary
from pyqs.server.records import Lane, Needs, TaskEntry, WorkerRecord, needs_of
from pyqs.server.scheduler import queue_name
from pyqs.space.queue import BURIED, DELAYED, LEASED, READY
from pyqs.wire.messages import number_of

_LONGEST_NOTE = 200
_STATES_TOUCHED = {"cancel": (READY, DELAYED, LEASED), "purge": (READY, DELAYED, BURIED), "retry": (BURIED,)}
_count, _position = attrgetter("count"), attrgetter("position")


def running_task(worker: WorkerRecord) -> TaskEntry | None:
    """The rest of what a worker holds has not begun."""
    return min(worker.held.values(), key=_position, default=None)


class TaskQueues:
    """A `QueueKeeper`."""

    def __init__(self, hub: Hub, outcomes: Outcomes) -> None:
        self._hub, self._outcomes = hub, outcomes
        self._dispatcher = dispatcher = hub.dispatcher
        self._ledger, self._scheduler = dispatcher.ledger, dispatcher.scheduler

    @property
    def unfinished(self) -> int:
        ledger = self._ledger
        return ledger.added - ledger.done - ledger.failed - ledger.cancelled

    @property
    def is_stuck(self) -> bool:
        """Whether some tasks wait for a `resume` or for a node that fits them, which may never come."""
        waiting = (needs for needs, lane in self._ledger.lanes.items() if lane.ready)
        return any(queue_name(needs) in self._scheduler.paused or self._scheduler.obstacle(needs) for needs in waiting)

    def describe_queues(self) -> list[QueueSummary]:
        ledger = self._ledger
        # Unless some entries are runs, a million tasks are counted without looking at one.
        has_runs = len(ledger.tasks) - sum(len(lane.buried) for lane in ledger.lanes.values()) != self.unfinished
        held: Counter[Lane] = Counter()
        running: Counter[Lane] = Counter()
        for worker in self._workers():
            if first := running_task(worker):
                running[first.queue] += 1
            for entry in worker.held.values() if has_runs else ():
                held[entry.queue] += entry.count
        summaries = {name: self._empty(name) for name in ("tasks", *sorted(self._scheduler.paused))}
        reasons: dict[str, dict[str, None]] = {}
        for needs, lane in ledger.lanes.items():
            name = queue_name(needs)
            ready = sum(map(_count, lane.ready.values())) + held[lane] if has_runs else len(lane.ready) + lane.leased
            summary = summaries.setdefault(name, self._empty(name))
            summary["ready"] += ready - running[lane]
            summary["running"] += running[lane]
            summary["delayed"] += len(lane.delayed)
            summary["buried"] += len(lane.buried)
            if ready > running[lane]:
                reasons.setdefault(name, {})[self._reason(needs)] = None
        for name, found in reasons.items():
            summaries[name]["reason"] = "; ".join(found)
        return list(summaries.values())

    def list_jobs(self, queue: str, limit: int) -> list[dict[str, Any]]:
        lanes = self._lanes(queue)
        held = self._held(lanes)
        running = {entry for entry in map(running_task, self._workers()) if entry}
        first_ready = (lane.ready[rank] for lane in lanes for rank in heapq.nsmallest(limit, lane.ready))
        entries = itertools.chain(
            (entry for entry in held if entry in running),
            *(lane.buried.values() for lane in lanes),
            (entry for entry in held if entry not in running),
            sorted(first_ready, key=attrgetter("rank")),
            *(lane.delayed.values() for lane in lanes),
        )
        jobs = (self.describe(entry, at, entry in running and not at) for entry in entries for at in range(entry.count))
        return list(itertools.islice(jobs, limit))

    def control(self, action: Action, queue: str, job: int | None) -> int:
        if action in ("pause", "resume"):
            return self._set_paused(queue, action == "pause")
        if job is None:
            return self.apply(action, self.candidates(action, queue))
        entry = self.find(job)
        if entry and entry.queue in self._lanes(queue) and entry.state in _STATES_TOUCHED[action]:
            return self.apply(action, [self._cut_out(entry, job)])
        return 0

    def candidates(self, action: Action, queue: str) -> list[TaskEntry]:
        lanes, states = self._lanes(queue), _STATES_TOUCHED[action]
        found = self._held(lanes) if LEASED in states else []
        for lane in lanes:
            for state, entries in (READY, lane.ready), (DELAYED, lane.delayed), (BURIED, lane.buried):
                if state in states:
                    found += entries.values()
        return found

    def apply(self, action: Action, jobs: list[TaskEntry]) -> int:
        chosen = [entry for entry in jobs if entry.state in _STATES_TOUCHED[action]]
        for entry in chosen:
            if entry.state is not BURIED:
                self._dispatcher.cancel(entry)
                continue
            self._outcomes.unbury(entry, retried=action == "retry")
            if action == "retry":
                self._hub.owners.reopen(entry)
            else:
                self._hub.space.settle(entry)
                del self._ledger.tasks[entry.id]
        return sum(map(_count, chosen))

    def find(self, task_id: int) -> TaskEntry | None:
        """The entry that is that task, or the run that it is in."""
        tasks = self._ledger.tasks
        runs = (entry for entry in tasks.values() if entry.id < task_id < entry.id + entry.count)
        return tasks.get(task_id) or next(runs, None)

    def describe(self, entry: TaskEntry, offset: int, is_running: bool) -> dict[str, Any]:
        job: dict[str, Any] = {
            "id": entry.id + offset,
            "number": number_of(entry.id) + offset,
            "state": "running" if is_running else "ready" if entry.state is LEASED else entry.state.value,
            "note": entry.note and entry.note[:_LONGEST_NOTE],
            "queue": queue_name(entry.needs),
            "attempt": entry.troubles.attempt,
        }
        if is_running:
            job["seconds"] = self._hub.loop.now - self._outcomes.started(entry)
        elif entry.state is BURIED:
            job["error"] = self._outcomes.error_of(entry)
        elif entry.troubles.events:
            job["error"] = entry.troubles.events[-1][2]
        return job

    def _cut_out(self, entry: TaskEntry, task_id: int) -> TaskEntry:
        if entry.id < task_id:
            entry = self._ledger.cut(entry, task_id - entry.id)
        if entry.count > 1:
            self._ledger.cut(entry, 1)
        return entry

    def _set_paused(self, queue: str, paused: bool) -> int:
        if paused:  # a worker holds only moments of work beyond its running task, or its supervisor takes that back
            self._scheduler.paused.add(queue)
        else:
            self._scheduler.paused.discard(queue)
        self._dispatcher.reconsider()
        return sum(each["ready"] + each["delayed"] for each in self.describe_queues() if each["name"] == queue)

    def _reason(self, needs: Needs) -> str:
        if queue_name(needs) in self._scheduler.paused:
            return "the queue is paused"
        if self._hub.nodes.are_dismissed:
            return "the server is stopping"
        if self._dispatcher.on_hold:
            return "the definition has not returned yet"
        if obstacle := self._scheduler.obstacle(needs):
            return obstacle
        fitting = [node for node in self._dispatcher.nodes.values() if node.fits(needs)]
        if not (willing := [node for node in fitting if node.takes_work]):
            return "every node that could run them is asleep, resting or leaving"
        return "its workers are busy" if any(node.workers for node in willing) else "its workers are starting"

    def _empty(self, name: str) -> QueueSummary:
        paused = name in self._scheduler.paused
        return QueueSummary(name=name, ready=0, delayed=0, running=0, buried=0, paused=paused, reason="")

    def _lanes(self, queue: str) -> set[Lane]:
        return {lane for lane in self._ledger.lanes.values() if queue_name(needs_of(lane)) == queue}

    def _held(self, lanes: set[Lane]) -> list[TaskEntry]:
        return [entry for worker in self._workers() for entry in worker.held.values() if entry.queue in lanes]

    def _workers(self) -> Iterator[WorkerRecord]:
        return (worker for node in self._dispatcher.nodes.values() for worker in node.workers.values())
