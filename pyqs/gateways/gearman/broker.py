"""The life of Gearman jobs. No I/O."""

import socket
from typing import Any

from pyqs.gateways.broker import Broker, Clock, Row
from pyqs.gateways.gearman.codec import LONGEST_HANDLE, Type
from pyqs.gateways.gearman.functions import Client, Function, FunctionJob, Run, Worker, identity, level_of
from pyqs.space.queue import BURIED, LEASED, State
from pyqs.space.space import Space

DEFAULT_MAX_JOB_SIZE = 64 << 20
_LONGEST_ID = 20


class GearmanBroker(Broker[FunctionJob, Function]):
    PROTOCOL = "gearman"
    DETAILS = ("unique_id", "reducer", "losses")

    def __init__(self, space: Space, clock: Clock, max_job_size: int, job_retries: int = 0) -> None:
        super().__init__(space, clock, max_job_size)
        self.job_retries = job_retries
        self.sessions: dict[Any, None] = {}
        self.handle_prefix = b"H:%b:" % socket.gethostname().encode()[: LONGEST_HANDLE - _LONGEST_ID - 3]

    def handle(self, job: FunctionJob) -> bytes:
        return b"%b%d" % (self.handle_prefix, job.id)

    def find(self, handle: bytes) -> FunctionJob | None:
        """The queued or running job with that handle."""
        id = handle.removeprefix(self.handle_prefix)
        job = self.jobs.get(int(id)) if id != handle and id.isdigit() and len(id) <= _LONGEST_ID else None
        return job if job and job.state is not BURIED else None

    def submit(
        self,
        function: Function,
        unique: bytes,
        body: bytes,
        priority: float,
        client: Client | None,
        reducer: bytes = b"",
        at: float | None = None,
    ) -> FunctionJob | None:
        """The new job or the one that it is merged into, or None if the function is full.

        With no client it is a background job. The caller offers it, after its own reply.
        """
        job = function.uniques.get(identity(unique, body)) if unique else None
        if job is None:
            if 0 < function.limits[level_of(priority)] <= sum(function.totals):
                return None
            self.last_id += 1
            job = FunctionJob(function, self.last_id, priority, unique, reducer, body)
            self._admit(job, at)
            if client is not None:
                function.foreground.add(job)
        if client is None:
            function.foreground.discard(job)
            self.changed[job.id] = job
        else:
            function.clients.setdefault(job, []).append(client)
        return job

    def assign(self, job: FunctionJob, worker: Worker | None, timeout: float | None) -> None:
        self.space.lease(job, worker, self.clock.now + timeout if timeout else None)
        job.queue.running[job] = Run(worker)

    def relay(self, job: FunctionJob, type: int, data: bytes) -> None:
        for client in job.clients:
            client.report(job, type, data)

    def finish(self, job: FunctionJob, type: int, data: bytes = b"") -> None:
        """End a job, and tell its clients how."""
        self._retire(job, type, data)
        self.space.settle(job)
        self.jobs.remove(job.id)
        job.queue.reducers.pop(job, None)
        if job.background:
            self.changed[job.id] = job
        else:
            job.queue.foreground.remove(job)

    def fail(self, job: FunctionJob, summary: str, traceback: str) -> None:
        """Fail a job for its clients. Nobody would hear of a background job's failure, so that is kept."""
        if job.background:
            self.relay(job, Type.WORK_EXCEPTION, summary.encode(errors="replace"))
            job.queue.clients.pop(job, None)
            self.bury(job, reason=traceback)
        else:
            self.finish(job, Type.WORK_EXCEPTION, summary.encode(errors="replace"))

    def detach(self, job: FunctionJob, client: Client) -> None:
        """A client has gone. A job that nobody wants any more is dropped, unless it is running."""
        job.queue.clients[job] = [other for other in job.clients if other is not client]
        if not (job.clients or job.background or job.state is LEASED):
            self.cancel(job)

    def lose(self, job: FunctionJob) -> None:
        """The job's worker has gone, given up its function or run out of time."""
        del job.queue.running[job]
        job.queue.losses[job] = job.losses + 1
        if not (job.clients or job.background):
            self.cancel(job)
        elif not 0 < self.job_retries <= job.losses:
            self._requeue(job)
        elif job.background:
            self.bury(job, reason=f"its worker was lost or timed out {job.losses} times (--job-retries)")
        else:
            self.cancel(job)

    def awaits_result(self, job: FunctionJob) -> bool:
        return bool(job.clients)

    def offer(self, queue: Function) -> None:
        if queue.sleepers and queue.ready and not queue.paused:
            for worker in list(queue.sleepers):
                worker.wake()

    def lend(self, job: FunctionJob) -> None:
        self.assign(job, None, None)

    def complete(self, job: FunctionJob, result: bytes) -> None:
        self.finish(job, Type.WORK_COMPLETE, result)

    def bury(self, job: FunctionJob, *, reason: str | None) -> None:
        self._retire(job, Type.WORK_FAIL, b"")
        self._set_aside(job, reason)
        self.changed[job.id] = job

    def retry(self, job: FunctionJob) -> None:
        del self.burials[job.id]
        self._admit(job, None)
        self._requeue(job)

    def cancel(self, job: FunctionJob) -> None:
        self.finish(job, Type.WORK_FAIL)

    def _admit(self, job: FunctionJob, at: float | None) -> None:
        function = job.queue
        self.jobs.add(job.id, job)
        function.totals[job.level] += 1
        if key := identity(job.unique, job.body):
            function.uniques.setdefault(key, job)  # a retried job may have a younger twin
        self.space.write(job, at=at)

    def _retire(self, job: FunctionJob, type: int, data: bytes) -> None:
        """Undo `_admit`, but for the job's place in `jobs` and in the space."""
        if job.state is BURIED:
            del self.burials[job.id]
            return
        self.relay(job, type, data)
        function = job.queue
        function.clients.pop(job, None)
        function.losses.pop(job, None)
        function.running.pop(job, None)
        function.totals[job.level] -= 1
        if job.unique and function.uniques.get(key := identity(job.unique, job.body)) is job:
            del function.uniques[key]

    def _requeue(self, job: FunctionJob) -> None:
        self.last_id += 1  # spent on a place at the back of the job's level
        self.space.write(job, rank=(job.rank[0], self.last_id))
        if job.background:
            self.changed[job.id] = job
        self.offer(job.queue)

    def _on_due(self, job: FunctionJob, previous: State) -> None:
        if previous is not LEASED:
            self.offer(job.queue)
            return
        if worker := job.queue.running[job].worker:
            del worker.held[self.handle(job)]
        self.lose(job)

    def _make_queue(self, label: bytes) -> Function:
        return Function(label, self._on_due)

    def _details(self, job: FunctionJob) -> tuple[Any, ...]:
        return job.unique, job.reducer, job.losses

    def _restore(self, row: Row, at: float | None) -> FunctionJob:
        unique, reducer, losses = row.details
        job = FunctionJob(self.open_queue(row.queue), row.id, row.priority, unique, reducer, row.body)
        if losses:
            job.queue.losses[job] = losses
        self._admit(job, at)
        return job
