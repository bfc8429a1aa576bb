"""A gateway's queues, as `pyqs-manage`, the dashboard and the metrics see them."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from pyqs.gateways.broker import Broker, Job, JobQueue, printable
from pyqs.server.keeper import Action, QueueSummary
from pyqs.space.queue import BURIED, DELAYED, LEASED, READY, State

_NOTE_BYTES = 80
_STATES_TOUCHED = {
    "cancel": (LEASED, READY, DELAYED),
    "purge": (READY, DELAYED, BURIED),
    "retry": (BURIED,),
}


class Keeper:
    def __init__(
        self, broker: Broker[Any, Any], count_cpus: Callable[[], int], stop_handler: Callable[[Job], None]
    ) -> None:
        self._broker, self._count_cpus, self._stop_handler = broker, count_cpus, stop_handler

    def describe_queues(self) -> list[QueueSummary]:
        return [
            QueueSummary(
                name=queue.title,
                ready=len(queue.ready),
                delayed=len(queue.delayed),
                running=queue.leased,
                buried=len(queue.buried),
                paused=queue.paused,
                reason=self._reason(queue) if queue.ready else "",
            )
            for queue in self._broker.queues.values()
        ]

    def list_jobs(self, queue: str, limit: int) -> list[dict[str, Any]]:
        if (found := self._find(queue)) is None:
            return []
        ready = [found.ready[rank] for rank in heapq.nsmallest(limit, found.ready)]
        jobs = itertools.chain(found.running, found.buried.values(), ready, found.delayed.values())
        return [self._describe(job) for job in itertools.islice(jobs, limit)]

    def control(self, action: Action, queue: str, job: int | None) -> int:
        broker = self._broker
        if (found := self._find(queue)) is None:
            return 0
        if action in ("pause", "resume"):
            waiting = len(found.ready) + len(found.delayed)
            broker.set_paused(found, action == "pause")
            return waiting
        if job is None:
            return self.apply(action, self.candidates(action, queue))
        one = broker.jobs.get(job)
        return self.apply(action, [one]) if one and one.queue is found else 0

    def candidates(self, action: Action, queue: str) -> list[Job]:
        if (found := self._find(queue)) is None:
            return []
        by_state: dict[State, Iterable[Job]] = {
            LEASED: found.running,
            READY: found.ready.values(),
            DELAYED: found.delayed.values(),
            BURIED: found.buried.values(),
        }
        return list(itertools.chain.from_iterable(by_state[state] for state in _STATES_TOUCHED[action]))

    def apply(self, action: Action, jobs: list[Job]) -> int:
        broker = self._broker
        chosen = [each for each in jobs if each.state in _STATES_TOUCHED[action]]
        for each in chosen:
            if action == "retry":
                broker.retry(each)
            else:
                self._stop_handler(each)
                broker.cancel(each)
        return len(chosen)

    def _find(self, title: str) -> JobQueue[Any] | None:
        return next((queue for queue in self._broker.queues.values() if queue.title == title), None)

    def _reason(self, queue: JobQueue[Any]) -> str:
        if queue.paused:
            return "the queue is paused"
        if queue.has_workers or (queue.handled and self._count_cpus()):
            return "its workers are busy"
        return "no node is connected" if queue.handled else "no worker is connected"

    def _describe(self, job: Job) -> dict[str, Any]:
        described = {
            "id": job.id,
            "state": "running" if job.state is LEASED else job.state.value,
            "note": printable(job.body[:_NOTE_BYTES]) + "..." * (len(job.body) > _NOTE_BYTES),
        }
        if job.state is BURIED:
            described["error"] = self._broker.burials[job.id].reason or "its worker buried it"
        return described
