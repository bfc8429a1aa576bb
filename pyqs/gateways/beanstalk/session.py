"""One beanstalk connection's commands. No I/O."""

from collections.abc import Callable

from pyqs.gateways.beanstalk import codec, stats
from pyqs.gateways.beanstalk.broker import BeanstalkBroker
from pyqs.gateways.beanstalk.tubes import Roster, TubeJob
from pyqs.gateways.session import Peer
from pyqs.space.queue import BURIED, DELAYED, LEASED
from pyqs.wire.loop import Timer

NOT_FOUND, TIMED_OUT, DEADLINE_SOON = b"NOT_FOUND\r\n", b"TIMED_OUT\r\n", b"DEADLINE_SOON\r\n"
SAFETY_MARGIN = 1.0  # a worker is not left waiting in the last second of a job that it holds


class BeanstalkSession:
    """Each command's method returns its reply, or None if that comes later or never."""

    def __init__(self, broker: BeanstalkBroker, peer: Peer) -> None:
        self._broker, self._peer = broker, peer
        self._parser = codec.Parser(broker.max_job_size)
        self.unread = self._parser.unread
        self.blocked = False
        self.reserved: dict[int, TubeJob] = {}
        self._used = broker.default
        self._watched = Roster()
        self._timer: Timer | None = None
        self._input_ended = False
        self._roles: set[str] = set()  # the statistics that count this connection
        self._become("current-connections")
        broker.counts["total-connections"] += 1
        self._used.users += 1
        self.watch(b"default")

    def step(self) -> bool:
        request = self._parser.next()
        if request is None:
            return False
        name, arguments = request
        self._broker.counts[name] += 1
        if reply := _COMMANDS[name](self, *arguments):
            self._peer.send(reply)
        return True

    def end_input(self) -> None:
        self._input_ended = True
        if self.blocked:
            self._answer_reserve(TIMED_OUT)

    def close(self) -> None:
        broker = self._broker
        if self.blocked:
            self._stop_waiting()
        jobs = list(self.reserved.values())
        broker.give_back(jobs)
        for job in jobs:
            broker.offer(job.queue)
        for role in self._roles:
            broker.counts[role] -= 1
        for tube in self._watched.tubes:
            tube.watchers -= 1
            broker.drop_if_unused(tube)
        self._used.users -= 1
        broker.drop_if_unused(self._used)

    def job_arrived(self) -> None:
        self._answer_reserve(self._reserve_next() or TIMED_OUT)

    # Producing

    def put(self, priority: int, delay: int, ttr: int, body: bytes | None) -> bytes:
        broker = self._broker
        if "current-producers" not in self._roles:
            self._become("current-producers")
        if body is None or broker.draining or broker.journal_failing:
            broker.last_id += 1  # as in beanstalkd
            if body is None:
                return b"EXPECTED_CRLF\r\n"
            return b"DRAINING\r\n" if broker.draining else b"OUT_OF_MEMORY\r\n"
        job = broker.put(self._used, priority, delay, ttr, body)
        broker.offer(self._used)
        return b"INSERTED %d\r\n" % job.id

    def put_too_big(self) -> bytes:
        self._broker.counts["put"] += 1
        return b"JOB_TOO_BIG\r\n"

    def use(self, label: bytes) -> bytes:
        previous, self._used = self._used, self._broker.open_queue(label)
        self._used.users += 1
        previous.users -= 1
        self._broker.drop_if_unused(previous)
        return self.list_tube_used()

    # Working

    def watch(self, label: bytes) -> bytes:
        if self._watched.get(label) is None:
            tube = self._broker.open_queue(label)
            tube.watchers += 1
            self._watched.add(tube)
        return b"WATCHING %d\r\n" % len(self._watched.tubes)

    def ignore(self, label: bytes) -> bytes:
        tube = self._watched.get(label)
        if tube is not None:
            if len(self._watched.tubes) == 1:
                return b"NOT_IGNORED\r\n"
            self._watched.remove(tube)
            tube.watchers -= 1
            self._broker.drop_if_unused(tube)
        return b"WATCHING %d\r\n" % len(self._watched.tubes)

    def reserve(self, timeout: int | None = None) -> bytes | None:
        if "current-workers" not in self._roles:
            self._become("current-workers")
        if reply := self._reserve_next():
            return reply
        now = self._broker.clock.now
        endings = [(job.due - SAFETY_MARGIN, DEADLINE_SOON) for job in self.reserved.values() if job.due]
        if self._input_ended:
            timeout = 0
        if timeout is not None:
            endings.append((now + timeout, TIMED_OUT))
        if endings:
            when, ending = min(endings)
            if when <= now:
                return ending
            self._timer = self._broker.clock.call_at(when, lambda: self._answer_reserve(ending))
        self.blocked = True
        self._broker.counts["current-waiting"] += 1
        for tube in self._watched.tubes:
            tube.waiting[self] = None
        return None

    reserve_with_timeout = reserve

    def reserve_job(self, id: int) -> bytes:
        job = self._broker.jobs.get(id)
        if job is None or job.state is LEASED:
            return NOT_FOUND
        self._become("current-workers")
        return self._take(job)

    def delete(self, id: int) -> bytes:
        job = self._broker.jobs.get(id)
        if job is None or (job.state is LEASED and job.holder is not self):
            return NOT_FOUND
        self._broker.complete(job, b"")
        return b"DELETED\r\n"

    def release(self, id: int, priority: int, delay: int) -> bytes:
        if (job := self.reserved.get(id)) is None:
            return NOT_FOUND
        self._broker.release(job, priority, delay)
        self._broker.offer(job.queue)
        return b"RELEASED\r\n"

    def bury(self, id: int, priority: int) -> bytes:
        if (job := self.reserved.get(id)) is None:
            return NOT_FOUND
        self._broker.bury(job, priority=priority)
        return b"BURIED\r\n"

    def touch(self, id: int) -> bytes:
        if (job := self.reserved.get(id)) is None:
            return NOT_FOUND
        self._broker.touch(job, self)
        return b"TOUCHED\r\n"

    # Looking and mending

    def peek(self, id: int) -> bytes:
        return _found(self._broker.jobs.get(id))

    def peek_ready(self) -> bytes:
        return _found(self._used.first())

    def peek_delayed(self) -> bytes:
        return _found(self._used.soonest())

    def peek_buried(self) -> bytes:
        return _found(self._used.longest_buried())

    def kick(self, bound: int) -> bytes:
        tube, count = self._used, 0
        next_job = tube.longest_buried if tube.buried else tube.soonest
        while count < bound and (job := next_job()):
            self._broker.kick(job)
            count += 1
        self._broker.offer(tube)
        return b"KICKED %d\r\n" % count

    def kick_job(self, id: int) -> bytes:
        job = self._broker.jobs.get(id)
        if job is None or job.state not in (BURIED, DELAYED):
            return NOT_FOUND
        self._broker.retry(job)
        return b"KICKED\r\n"

    def pause_tube(self, label: bytes, seconds: int) -> bytes:
        if (tube := self._broker.queues.get(label)) is None:
            return NOT_FOUND
        self._broker.pause(tube, seconds)
        return b"PAUSED\r\n"

    def stats(self) -> bytes:
        return codec.mapping(stats.of_server(self._broker))

    def stats_job(self, id: int) -> bytes:
        job = self._broker.jobs.get(id)
        return NOT_FOUND if job is None else codec.mapping(stats.of_job(self._broker, job))

    def stats_tube(self, label: bytes) -> bytes:
        tube = self._broker.queues.get(label)
        return NOT_FOUND if tube is None else codec.mapping(stats.of_tube(self._broker, tube))

    def list_tubes(self) -> bytes:
        return codec.listing(self._broker.roster.labels())

    def list_tubes_watched(self) -> bytes:
        return codec.listing(self._watched.labels())

    def list_tube_used(self) -> bytes:
        return b"USING %b\r\n" % self._used.label

    def quit(self) -> None:
        self._peer.hang_up()

    def refuse(self, reply: bytes) -> bytes:
        return reply

    def _become(self, role: str) -> None:
        self._broker.counts[role] += role not in self._roles
        self._roles.add(role)

    def _reserve_next(self) -> bytes | None:
        best = None
        for tube in self._watched.tubes:
            job = tube.first() if tube.ready and not tube.paused else None
            if job and (best is None or job.rank < best.rank):
                best = job
        return self._take(best) if best else None

    def _take(self, job: TubeJob) -> bytes:
        self._broker.reserve(job, self)
        return b"RESERVED %d %d\r\n%b\r\n" % (job.id, len(job.body), job.body)

    def _answer_reserve(self, reply: bytes) -> None:
        self._stop_waiting()
        self._peer.send(reply)
        self._peer.resume()

    def _stop_waiting(self) -> None:
        self.blocked = False
        self._broker.counts["current-waiting"] -= 1
        for tube in self._watched.tubes:
            del tube.waiting[self]
        if self._timer:
            self._timer.cancel()
            self._timer = None


_COMMANDS: dict[str, Callable[..., bytes | None]] = {
    name: getattr(BeanstalkSession, name.replace("-", "_")) for name in (*codec.ARGUMENTS, "put-too-big", "refuse")
}


def _found(job: TubeJob | None) -> bytes:
    return NOT_FOUND if job is None else b"FOUND %d %d\r\n%b\r\n" % (job.id, len(job.body), job.body)
