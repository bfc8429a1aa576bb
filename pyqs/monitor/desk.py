"""The calls that `pyqs-manage` and the displays make. `status` is the snapshot that every view draws on."""

import time
from collections.abc import Callable
from typing import Any

from pyqs.errors import UsageError
from pyqs.monitor.outcomes import Outcomes
from pyqs.monitor.steering import Steering
from pyqs.monitor.task_queues import TaskQueues, running_task
from pyqs.server.hub import Hub
from pyqs.server.keeper import Action, QueueKeeper
from pyqs.server.records import NodeRecord
from pyqs.server.scheduler import queue_name
from pyqs.wire.endpoint import LATER, Call

_FORMAT = 1
_QUEUES_NAMED = 20
_OPEN_TO = {"cancel": "waiting or running", "purge": "waiting or failed", "retry": "failed"}


class MonitorDesk:
    """Make it on the loop's thread. `more_to_come` says whether generators have tasks yet to yield."""

    def __init__(self, hub: Hub, more_to_come: Callable[[], bool] = lambda: False) -> None:
        self._hub, self._more_to_come = hub, more_to_come
        self._started = hub.loop.now
        self._outcomes = Outcomes(self._started)
        self._tasks = TaskQueues(hub, self._outcomes)
        self._steering = Steering(hub.loop, self._find)
        self.dashboard_url: str | None = None
        hub.on_ended.append(lambda ended: self._outcomes.watch(ended, hub.loop.now))
        hub.methods.offer(self.status, self.history, self.list_jobs, self.control_queue, self.control_job)

    def snapshot(self) -> dict[str, Any]:
        """For other threads."""
        return self._hub.loop.call(self.status, None)

    def status(self, call: Call | None) -> dict[str, Any]:
        hub, now, throughput = self._hub, self._hub.loop.now, self._outcomes.throughput
        ledger, unfinished = hub.dispatcher.ledger, self._tasks.unfinished
        nodes = [self._describe_node(node) for node in hub.dispatcher.nodes.values()]
        running = sum(len(node["running"]) for node in nodes)
        rate = throughput.rate(now, 4 * hub.dispatcher.cpus) if unfinished else 0.0
        more_to_come = self._more_to_come()
        return {
            "format": _FORMAT,
            "uri": hub.address.uri,
            "dashboard": self.dashboard_url,
            "time": time.time(),
            "uptime": now - self._started,
            "tasks": {
                "added": ledger.added,
                "waiting": unfinished - running,
                "running": running,
                "done": ledger.done,
                "failed": ledger.failed,
                "cancelled": ledger.cancelled,
            },
            "more_to_come": more_to_come,
            "ending": hub.nodes.are_dismissed,
            "rate": rate,
            "seconds_left": unfinished / rate if rate and not (more_to_come or self._tasks.is_stuck) else None,
            "nodes": nodes,
            "queues": [queue for keeper in self._keepers for queue in keeper.describe_queues()],
            "failures": self._outcomes.failures.describe(),
            "throughput": throughput.series(now),
        }

    def history(self, call: Call, after_row: int, limit: int) -> object:
        """Rows of the journal, and the last one's number. With no journal: all that is remembered, and None."""
        if from_journal := self._hub.methods.get("journal_history"):
            return from_journal(call, after_row, limit)
        return self._outcomes.history(time.time() - time.monotonic()), None

    def list_jobs(self, call: Call, queue: str, limit: int) -> list[dict[str, Any]]:
        return self._find(queue)[queue].list_jobs(queue, limit)

    def control_queue(self, call: Call, action: Action, queue: str | None) -> object:
        """Act on all of a queue's jobs, or on every queue's. Answers how many that touched in each."""
        self._steering.order(call, action, queue)
        return LATER

    def control_job(self, call: Call, action: Action, queue: str | None, job: int) -> None:
        """With no queue, `job` is one of pyqs's own tasks, in whatever group."""
        if queue is None:
            entry = self._tasks.find(job)
            touched = entry and self._tasks.control(action, queue_name(entry.needs), job)
        else:
            touched = self._find(queue)[queue].control(action, queue, job)
        if not touched:
            which = f"job {job} in {queue}" if queue else f"task {job}"
            raise UsageError(f"there is no {_OPEN_TO[action]} {which} to {action}; see `pyqs-manage jobs`")

    @property
    def _keepers(self) -> list[QueueKeeper]:
        return [self._tasks, *self._hub.keepers]

    def _find(self, queue: str | None) -> dict[str, QueueKeeper]:
        known = {each["name"]: keeper for keeper in self._keepers for each in keeper.describe_queues()}
        if queue is None:
            return known
        if queue not in known:
            names = ", ".join(list(known)[:_QUEUES_NAMED]) + ", ..." * (len(known) > _QUEUES_NAMED)
            raise UsageError(f"there is no queue {queue!r}; the queues are: {names}")
        return {queue: known[queue]}

    def _describe_node(self, node: NodeRecord) -> dict[str, Any]:
        running = [entry for entry in map(running_task, node.workers.values()) if entry]
        states = {
            "leaving": node.leaving,
            "asleep": node.asleep,
            "resting": node.resting,
            "set aside": node.set_aside,
            "working": running,
            "idle": node.workers,
        }
        return {
            "number": node.number,
            "host": node.host,
            "pid": node.pid,
            "state": next((state for state, holds in states.items() if holds), "starting"),
            "cpus": node.cpus,
            "gpus": len(node.gpus),
            "groups": list(node.groups),
            "done": node.done,
            "failed_attempts": node.failed,
            "running": [self._tasks.describe(entry, 0, True) for entry in running],
        }
