"""`server.handle`: gateway jobs that run as Python functions on the nodes."""

import logging
from collections import deque
from concurrent.futures import CancelledError
from functools import cached_property, partial
from typing import Any

from pyqs.client.client import Client
from pyqs.client.future import TaskFuture
from pyqs.definition.server import Handler
from pyqs.gateways.broker import Broker, Job, JobQueue
from pyqs.packing.failures import RemoteTraceback
from pyqs.server.hub import Hub
from pyqs.space.queue import LEASED
from pyqs.task import DEFAULT_TERMS

log = logging.getLogger("pyqs")

# Beyond two jobs for each core, the nodes get as many as they have finished in this time.
_AHEAD_SECONDS = 0.02
_MOST_AHEAD = 4096


class Handlers:
    """All but `close` is called on the loop's thread.

    A job stays in its own queue, where it can be seen, paused and taken by outside workers, until the
    nodes will soon have room for it. It is then leased, and a task is made of it.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._functions: dict[JobQueue[Any], Handler] = {}
        self._turns: deque[tuple[Broker[Any, Any], JobQueue[Any]]] = deque()
        self._running: dict[Job, TaskFuture[Any]] = {}
        self._recently_ended: deque[float] = deque(maxlen=_MOST_AHEAD)
        self._closing = False

    def add(self, broker: Broker[Any, Any], label: bytes, function: Handler) -> None:
        if not self._turns:
            self._hub.loop.after_turn.append(self._feed)
        queue = broker.open_queue(label)
        if not queue.handled:
            self._turns.append((broker, queue))
        queue.handled, self._functions[queue] = True, function

    def stop(self, job: Job) -> None:
        """End the task of a job that has been cancelled, if it has one."""
        if future := self._running.get(job):
            self._client.stop_all([(future.number, 1)], "cancel")

    def close(self) -> None:
        """Take the last results, once the nodes have left. Jobs with none stay in the journal."""
        self._hub.loop.call(setattr, self, "_closing", True)
        if self._running:
            self._client.link.ask("count_cpus")  # answered only after all that the nodes have said
            self._client.abort()

    @cached_property
    def _client(self) -> Client:
        return Client(self._hub.link())

    def _feed(self) -> None:
        turns, cpus = self._turns, self._hub.dispatcher.cpus
        if not cpus or self._closing:
            return
        recent, long_ago = self._recently_ended, self._hub.loop.now - _AHEAD_SECONDS
        while recent and recent[0] < long_ago:
            recent.popleft()
        room, empty = 2 * cpus + len(recent), 0
        while len(self._running) < room and empty < len(turns):
            broker, queue = turns[0]
            turns.rotate(-1)
            if job := None if queue.paused else queue.first():
                self._start(broker, job)
            empty = 0 if job else empty + 1

    def _start(self, broker: Broker[Any, Any], job: Any) -> None:
        broker.lend(job)
        try:
            future = self._client.submit(DEFAULT_TERMS, self._functions[job.queue], (job.body,), None)
        except Exception as error:  # what the function refers to has become impossible to pickle
            self._hub.loop.post(self._fail, broker, job, error)
            return
        self._running[job] = future
        future.add_done_callback(partial(self._hub.loop.post, self._settle, broker, job))

    def _settle(self, broker: Broker[Any, Any], job: Job, future: TaskFuture[Any]) -> None:
        del self._running[job]
        self._recently_ended.append(self._hub.loop.now)
        if job.state is not LEASED or (future.cancelled() and self._closing):
            return
        if error := CancelledError("its task was cancelled") if future.cancelled() else future.exception():
            self._fail(broker, job, error)
        elif isinstance(result := future.result(), bytes | bytearray):
            broker.complete(job, bytes(result))
        elif result is None or not broker.awaits_result(job):
            broker.complete(job, b"")
        else:
            kind = type(result).__name__
            self._fail(broker, job, TypeError(f"a handler must return bytes or None, not {kind}; encode it"))

    def _fail(self, broker: Broker[Any, Any], job: Any, error: BaseException) -> None:
        if job.state is LEASED:
            summary = f"{type(error).__name__}: {error}"
            traceback = str(error.__cause__) if isinstance(error.__cause__, RemoteTraceback) else summary
            log.error("job %d of %s: %s", job.id, job.queue.title, traceback)
            broker.fail(job, summary, traceback)
