"""The life of beanstalk jobs and tubes. No I/O."""

import secrets
from collections import defaultdict
from typing import Any

from pyqs.gateways.beanstalk.tubes import URGENT_BELOW, History, Roster, Tube, TubeJob, Worker
from pyqs.gateways.broker import Broker, Clock, Row
from pyqs.space.queue import BURIED, LEASED, READY, State
from pyqs.space.space import Space

DEFAULT_MAX_JOB_SIZE = 65535
_AGE_RESOLUTION = 0.05  # jobs put within this many seconds share one timestamp, which saves memory


class BeanstalkBroker(Broker[TubeJob, Tube]):
    PROTOCOL = "beanstalk"
    DETAILS = ("created", "delay", "ttr", "reserves", "timeouts", "releases", "buries", "kicks")

    def __init__(self, space: Space, clock: Clock, max_job_size: int) -> None:
        super().__init__(space, clock, max_job_size)
        self.roster = Roster()
        self.default = self.open_queue(b"default")
        self.counts: defaultdict[str, int] = defaultdict(int)  # by command, or by the statistic's name
        self.instance = secrets.token_hex(8)
        self.started = self._timestamp = clock.now
        self.records_written = 0

    def put(self, tube: Tube, priority: int, delay: int, ttr: int, body: bytes) -> TubeJob:
        now = self.clock.now
        if now - self._timestamp > _AGE_RESOLUTION:
            self._timestamp = now
        self.last_id = id = self.last_id + 1
        job = TubeJob(tube, id, priority, delay, ttr or 1, body, self._timestamp)
        self.jobs.add(id, job)
        self.changed[id] = job
        tube.total_jobs += 1
        self.counts["total-jobs"] += 1
        self._enqueue(job, now + delay if delay else None)
        return job

    def reserve(self, job: TubeJob, worker: Worker) -> None:
        self._leave(job)
        job.history().reserves += 1
        worker.reserved[job.id] = job
        job.queue.running[job] = worker
        self.touch(job, worker)

    def touch(self, job: TubeJob, worker: Worker) -> None:
        self.space.lease(job, worker, self.clock.now + job.ttr)

    def release(self, job: TubeJob, priority: int, delay: int) -> None:
        self._leave(job)
        job.rank, job.delay = (priority, job.id), delay
        job.history().releases += 1
        self.changed[job.id] = job
        self._enqueue(job, self.clock.now + delay if delay else None)

    def give_back(self, jobs: list[TubeJob]) -> None:
        """The jobs of a worker that has gone."""
        for job in jobs:
            self._leave(job)
            self._enqueue(job)

    def bury(self, job: TubeJob, *, reason: str | None = None, priority: int | None = None) -> None:
        if job.state is LEASED:
            job.history().buries += 1
        self._leave(job)
        self._set_aside(job, reason, None if priority is None else (priority, job.id))
        self.changed[job.id] = job

    def kick(self, job: TubeJob) -> None:
        self._leave(job)
        job.history().kicks += 1
        self.changed[job.id] = job
        self._enqueue(job)

    def cancel(self, job: TubeJob) -> None:
        self._leave(job)
        self.jobs.remove(job.id)
        self.changed[job.id] = job
        self.drop_if_unused(job.queue)

    def pause(self, tube: Tube, seconds: int) -> None:
        tube.pauses += 1
        self.set_paused(tube, seconds > 0)
        if seconds:
            tube.pause_seconds, tube.pause_ends = seconds, self.clock.now + seconds
            tube.pause_timer = self.clock.call_at(tube.pause_ends, lambda: self._end_pause(tube))

    def set_paused(self, queue: Tube, paused: bool) -> None:
        if queue.pause_timer:
            queue.pause_timer.cancel()
        queue.pause_timer, queue.pause_seconds = None, 0
        super().set_paused(queue, paused)
        self.drop_if_unused(queue)

    def drop_if_unused(self, tube: Tube) -> None:
        """A pause by `pyqs-manage` has no end, and keeps a tube so that it holds for later jobs too."""
        if tube.watchers or tube.users or tube.handled or tube is self.default or len(tube):
            return
        if tube.pause_timer:
            tube.pause_timer.cancel()
        elif tube.paused:
            return
        self.roster.remove(tube)
        self.drop_queue(tube)

    def offer(self, queue: Tube) -> None:
        while queue.waiting and queue.ready and not queue.paused:
            next(iter(queue.waiting)).job_arrived()

    def lend(self, job: TubeJob) -> None:
        self._leave(job)
        job.history().reserves += 1
        job.queue.running[job] = None
        self.space.lease(job, None)

    def complete(self, job: TubeJob, result: bytes) -> None:
        job.queue.deletes += 1
        self.cancel(job)

    def fail(self, job: TubeJob, summary: str, traceback: str) -> None:
        self.bury(job, reason=traceback)

    def retry(self, job: TubeJob) -> None:
        self.kick(job)
        self.offer(job.queue)

    def _leave(self, job: TubeJob) -> None:
        """Every change of state starts here, so that what is kept beside the space stays true."""
        state = job.state
        if state is READY:
            job.queue.urgent -= job.rank[0] < URGENT_BELOW
        elif state is LEASED:
            self._forget_worker(job)
        else:
            if state is BURIED:
                del self.burials[job.id]
            self.changed[job.id] = job
        self.space.settle(job)

    def _forget_worker(self, job: TubeJob) -> None:
        if worker := job.queue.running.pop(job):
            del worker.reserved[job.id]

    def _enqueue(self, job: TubeJob, at: float | None = None) -> None:
        """The caller offers the tube's jobs afterwards, once all that it moves are in place."""
        self.space.write(job, at=at)
        if at is not None:
            job.queue.note_delay(job, at)
        elif job.rank[0] < URGENT_BELOW:
            job.queue.urgent += 1

    def _on_due(self, job: TubeJob, previous: State) -> None:
        if previous is LEASED:
            self._forget_worker(job)
            job.history().timeouts += 1
            self.counts["job-timeouts"] += 1
        job.queue.urgent += job.rank[0] < URGENT_BELOW
        self.offer(job.queue)

    def _end_pause(self, tube: Tube) -> None:
        self.set_paused(tube, False)

    def _make_queue(self, label: bytes) -> Tube:
        tube = Tube(label, self._on_due)
        self.roster.add(tube)
        return tube

    def _details(self, job: TubeJob) -> tuple[Any, ...]:
        self.records_written += 1
        past = job.past or History()
        counts = past.reserves, past.timeouts, past.releases, past.buries, past.kicks
        return (self.unix_time(job.created), job.delay, job.ttr, *counts)

    def _restore(self, row: Row, at: float | None) -> TubeJob:
        created, delay, ttr, *counts = row.details
        if abs((created := self.clock_time(created)) - self._timestamp) > _AGE_RESOLUTION:
            self._timestamp = created
        tube = self.open_queue(row.queue)
        job = TubeJob(tube, row.id, row.priority, delay, ttr, row.body, self._timestamp)
        self.jobs.add(job.id, job)
        if any(counts):
            job.past = History(*counts)
        self._enqueue(job, at)
        return job
