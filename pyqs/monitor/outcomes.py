"""What the monitor remembers of tasks that have ended. Every task passes through `watch`, so it does little."""

from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from pyqs.monitor.failures import FailureGroups
from pyqs.monitor.throughput import Throughput
from pyqs.server.records import Ended, TaskEntry, WorkerRecord
from pyqs.space.queue import BURIED

_LIVES_KEPT, _FAILED_LIVES_KEPT = 10_000, 1000


class Outcomes:
    def __init__(self, now: float) -> None:
        self.throughput = Throughput(now)
        self.failures = FailureGroups()
        self._buried: dict[int, tuple[str, str]] = {}  # (group, error), for as long as the space keeps them
        self._heard: WeakKeyDictionary[WorkerRecord, float] = WeakKeyDictionary()
        # No entry is kept, since it holds its pickle. Failures are apart, so that successes do not push them out.
        self._lives: deque[tuple[Any, ...]] = deque(maxlen=_LIVES_KEPT)
        self._failed_lives: deque[tuple[Any, ...]] = deque(maxlen=_FAILED_LIVES_KEPT)

    def watch(self, ended: list[Ended], now: float) -> None:
        done = failed = 0
        last_worker, host, heard, begun = None, "", None, now
        remember = self._lives.append
        for entry, _, _, failure, worker in ended:
            if worker is not last_worker:
                last_worker, host, heard = worker, "", None
                if worker:
                    host, heard = worker.node.host, self._heard.get(worker, 0.0)
                    begun = min(begun, max(heard, entry.leased))
                    self._heard[worker] = now
            life = (
                entry.id,
                entry.count,
                entry.note,
                entry.added,
                entry.leased,
                heard,
                now,
                host,
                entry.troubles,
                failure,
            )
            if not failure or failure.kind == "cancelled":
                remember(life)
                if worker:  # a result from the journal says nothing of the rate
                    done += entry.count
            else:
                self._failed_lives.append(life)
                failed += entry.count
                group = self.failures.add(failure, entry.id, entry.count)
                if entry.state is BURIED:
                    self._buried[entry.id] = group, failure.headline
        if done or failed:
            self.throughput.add(done, failed, begun, now)

    def started(self, entry: TaskEntry) -> float:
        """When a running task began: a worker takes up the next of its batch as it reports the one before."""
        return max(entry.leased, self._heard.get(entry.holder, 0.0))

    def error_of(self, buried: TaskEntry) -> str:
        return self._buried.get(buried.id, ("", ""))[1]

    def unbury(self, entry: TaskEntry, *, retried: bool) -> None:
        if (known := self._buried.pop(entry.id, None)) and retried:
            self.failures.remove(known[0], entry.id)

    def history(self, epoch: float) -> list[dict[str, Any]]:
        """The latest tasks, as a journal gives them. `epoch` turns the loop's clock into Unix time."""
        rows = [
            {
                "id": task_id,
                "count": count,
                "note": note,
                "state": "done" if not failure else "cancelled" if failure.kind == "cancelled" else "failed",
                "host": host,
                "added": epoch + added,
                "started": None if heard is None else epoch + max(leased, heard),
                "ended": epoch + ended,
                "events": [[epoch + when, where, what] for when, where, what in troubles.events],
                "error": failure.summary if failure else None,
                "traceback": failure.traceback if failure else None,
            }
            for lives in (self._lives, self._failed_lives)
            for task_id, count, note, added, leased, heard, ended, host, troubles, failure in lives
        ]
        return sorted(rows, key=lambda row: (row["ended"], row["id"]))
