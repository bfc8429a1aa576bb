"""One Gearman connection, which may be a client, a worker and an administrator at once. No I/O."""

from collections.abc import Callable
from functools import partial

from pyqs.gateways.gearman import admin, codec
from pyqs.gateways.gearman.broker import GearmanBroker
from pyqs.gateways.gearman.codec import Line, Oversized, Packet, Type, error, packet
from pyqs.gateways.gearman.functions import HIGH, LOW, NORMAL, Function, FunctionJob
from pyqs.gateways.session import Peer
from pyqs.space.queue import LEASED

NOOP, NO_JOB = packet(Type.NOOP), packet(Type.NO_JOB)
ENDINGS = frozenset((Type.WORK_COMPLETE, Type.WORK_FAIL, Type.WORK_EXCEPTION))
_REPORTS = ENDINGS | {Type.WORK_DATA, Type.WORK_WARNING, Type.WORK_STATUS}
_NOT_FOUND_TEXTS: dict[int, bytes] = {
    Type.WORK_EXCEPTION: b"An exception was received for a job that does not exist",
    Type.WORK_DATA: b"Job does not exist on server",
    Type.WORK_WARNING: b"Job does not exist on server",
}
_LONGEST_CLIENT_ID = 127


class GearmanSession:
    """Each packet's method returns its reply, if it has one."""

    blocked = False  # a sleeping worker may still send requests

    def __init__(self, broker: GearmanBroker, peer: Peer, descriptor: int, address: str) -> None:
        self._broker, self._peer = broker, peer
        self._parser = codec.Parser(broker.max_job_size)
        self.unread = self._parser.unread
        self.descriptor, self.address, self.client_id = descriptor, address, b"-"
        self.abilities: dict[Function, float | None] = {}  # each with its timeout; the next to serve is first
        self.held: dict[bytes, FunctionJob] = {}
        self._awaited: set[FunctionJob] = set()
        self._wants_exceptions = self._asleep = False
        self._last_ended = b""
        broker.sessions[self] = None

    def step(self) -> bool:
        request = self._parser.next()
        if request is None:
            return False
        if type(request) is Packet:
            reply = self._carry_out(*request)
        elif isinstance(request, Line):
            reply = admin.answer(self._broker, request.words)
        elif isinstance(request, Oversized):
            reply = self._refuse_oversized(*request)
        elif isinstance(request, codec.Fault) and (reply := request.reply) is None:
            self._peer.hang_up()
        if reply:
            self._peer.send(reply)
        return True

    def end_input(self) -> None:
        """No Gearman request blocks."""

    def close(self) -> None:
        del self._broker.sessions[self]
        for job in list(self._awaited):
            self._broker.detach(job, self)
        self.reset_abilities()

    def report(self, job: FunctionJob, type: int, data: bytes) -> None:
        if type in ENDINGS:
            self._awaited.discard(job)
        handle = self._broker.handle(job)
        if type == Type.WORK_FAIL or (type == Type.WORK_EXCEPTION and not self._wants_exceptions):
            self._peer.send(packet(Type.WORK_FAIL, handle))
        else:
            self._peer.send(packet(type, handle + b"\0" + data))

    def wake(self) -> None:
        self._end_sleep()
        self._peer.send(NOOP)

    # As a client

    def submit(
        self,
        name: bytes,
        unique: bytes,
        body: bytes,
        *,
        priority: int = NORMAL,
        background: bool = False,
        reducer: bytes = b"",
        at: float | None = None,
    ) -> bytes | None:
        broker = self._broker
        if len(unique) > codec.LONGEST_UNIQUE:
            return error(b"ARGUMENT_TOO_LARGE", b"Unique value too large")
        if len(body) > broker.max_job_size:
            return self._too_large()
        if broker.draining:
            return error(b"QUEUE_ERROR", b"The server is draining and takes no new jobs")
        if broker.journal_failing and background:
            return error(b"QUEUE_ERROR", b"The server cannot write its journal")
        function = broker.open_queue(name)
        job = broker.submit(function, unique, body, priority, None if background else self, reducer, at)
        if job is None:
            return error(b"QUEUE_ERROR", b"Job queue is full")
        if not background:
            self._awaited.add(job)
        self._peer.send(packet(Type.JOB_CREATED, broker.handle(job)))
        broker.offer(function)
        return None

    def submit_epoch(self, name: bytes, unique: bytes, when: bytes, body: bytes) -> bytes | None:
        at = self._broker.clock_time(codec.number(when))
        return self.submit(name, unique, body, background=True, at=at if at > self._broker.clock.now else None)

    def submit_reduce(
        self, name: bytes, unique: bytes, reducer: bytes, _unused: bytes, body: bytes, *, background: bool
    ) -> bytes | None:
        return self.submit(name, unique, body, background=background, reducer=reducer)

    def get_status(self, handle: bytes) -> bytes:
        return packet(Type.STATUS_RES, handle + _progress(self._broker.find(handle)))

    def get_status_unique(self, unique: bytes) -> bytes:
        functions = self._broker.queues.values()
        job = next((function.uniques[unique] for function in functions if unique in function.uniques), None)
        waiting = len(job.clients) if job else 0
        return packet(Type.STATUS_RES_UNIQUE, b"%b%b\0%d" % (unique, _progress(job), waiting))

    def set_option(self, name: bytes) -> bytes:
        if name.lower() != b"exceptions":
            return error(b"UNKNOWN_OPTION", b"Server does not recognize given option")
        self._wants_exceptions = True
        return packet(Type.OPTION_RES, name)

    def set_client_id(self, id: bytes) -> None:
        self.client_id = id[:_LONGEST_CLIENT_ID] or b"-"

    def echo(self, data: bytes) -> bytes:
        return packet(Type.ECHO_RES, data)

    # As a worker

    def can_do(self, name: bytes, milliseconds: bytes = b"0") -> None:
        function, timeout = self._broker.open_queue(name), codec.number(milliseconds)
        self.abilities[function] = max(timeout, 1000) / 1000 if timeout > 0 else None
        function.workers.add(self)
        if self._asleep:
            function.sleepers[self] = None

    def cant_do(self, name: bytes) -> None:
        function = self._broker.queues.get(name)
        if function is not None and function in self.abilities:
            self._give_up([function])

    def reset_abilities(self) -> None:
        self._give_up(list(self.abilities))

    def pre_sleep(self) -> bytes | None:
        if self._next_job():
            self._end_sleep()
            return NOOP
        self._asleep = True
        for function in self.abilities:
            function.sleepers[self] = None
        return None

    def grab(self, *, with_unique: bool = False, with_reducer: bool = False) -> bytes:
        if self._asleep:
            self._end_sleep()
        job = self._next_job()
        if job is None:
            return NO_JOB
        function, handle = job.queue, self._broker.handle(job)
        timeout = self.abilities[function] = self.abilities.pop(function)  # its turn is over
        self._broker.assign(job, self, timeout)
        self.held[handle] = job
        if with_reducer and job.reducer:
            fields = handle, function.label, job.unique, job.reducer, job.body
            return packet(Type.JOB_ASSIGN_ALL, b"\0".join(fields))
        if with_unique:
            return packet(Type.JOB_ASSIGN_UNIQ, b"\0".join((handle, function.label, job.unique, job.body)))
        return packet(Type.JOB_ASSIGN, b"\0".join((handle, function.label, job.body)))

    def work(self, handle: bytes, data: bytes, *, type: int) -> bytes | None:
        job = self.held.get(handle)
        if job is None:
            if type == Type.WORK_FAIL and handle == self._last_ended:
                return None  # Perl follows an exception with a failure, and dies of an error in reply
            return error(b"JOB_NOT_FOUND", _NOT_FOUND_TEXTS.get(type, b"Job given in work result not found"))
        if type in ENDINGS:
            del self.held[handle]
            self._last_ended = handle
        if job.holder is not self:
            return None  # it was cancelled, which is no fault of the worker's
        if type in ENDINGS:
            self._broker.finish(job, type, data)
            return None
        if type == Type.WORK_STATUS:
            run, (numerator, _, denominator) = job.queue.running[job], data.partition(b"\0")
            run.numerator, run.denominator = codec.number(numerator), codec.number(denominator)
            data = numerator + b"\0" + denominator
        self._broker.relay(job, type, data)
        return None

    def _carry_out(self, type: int, payload: bytes) -> bytes | None:
        if type not in _PACKETS:
            return error(b"INVALID_COMMAND", b"Command not expected")
        count, method = _PACKETS[type]
        if not count:
            return method(self)
        if (arguments := codec.split(payload, count)) is None:
            return error(b"INVALID_PACKET", b"%b takes %d arguments" % (Type(type).name.encode(), count))
        return method(self, *arguments)

    def _refuse_oversized(self, type: int, beginning: bytes) -> bytes:
        handle = beginning.partition(b"\0")[0]
        job = self.held.get(handle) if type in _REPORTS else None
        if job and job.holder is self:  # its output has a hole, and running it again would not help
            reason = f"its worker sent more than {self._broker.max_job_size} bytes at once (--max-job-size)"
            self._broker.fail(job, reason, reason)
        if type in ENDINGS:
            self.held.pop(handle, None)
        return self._too_large()

    def _too_large(self) -> bytes:
        return error(b"ARGUMENT_TOO_LARGE", b"Data larger than %d bytes" % self._broker.max_job_size)

    def _next_job(self) -> FunctionJob | None:
        best = None
        for function in self.abilities:
            job = function.first() if function.ready and not function.paused else None
            if job and (best is None or job.rank[0] < best.rank[0]):
                best = job
        return best

    def _end_sleep(self) -> None:
        self._asleep = False
        for function in self.abilities:
            function.sleepers.pop(self, None)

    def _give_up(self, functions: list[Function]) -> None:
        for function in functions:
            del self.abilities[function]
            function.workers.remove(self)
            function.sleepers.pop(self, None)
        for handle, job in list(self.held.items()):
            if job.queue not in self.abilities:
                del self.held[handle]
                if job.holder is self:
                    self._broker.lose(job)


def _progress(job: FunctionJob | None) -> bytes:
    """Known, running, numerator and denominator, each after a separator."""
    if job and job.state is LEASED:
        run = job.queue.running[job]
        return b"\0%d\0%d\0%d\0%d" % (True, True, run.numerator, run.denominator)
    return b"\0%d\0%d\0%d\0%d" % (job is not None, False, 0, 0)


# Each request's number of arguments, and its method.
_PACKETS: dict[int, tuple[int, Callable[..., bytes | None]]] = {
    Type.SUBMIT_JOB: (3, GearmanSession.submit),
    Type.SUBMIT_JOB_HIGH: (3, partial(GearmanSession.submit, priority=HIGH)),
    Type.SUBMIT_JOB_LOW: (3, partial(GearmanSession.submit, priority=LOW)),
    Type.SUBMIT_JOB_BG: (3, partial(GearmanSession.submit, background=True)),
    Type.SUBMIT_JOB_HIGH_BG: (3, partial(GearmanSession.submit, priority=HIGH, background=True)),
    Type.SUBMIT_JOB_LOW_BG: (3, partial(GearmanSession.submit, priority=LOW, background=True)),
    Type.SUBMIT_JOB_EPOCH: (4, GearmanSession.submit_epoch),
    Type.SUBMIT_REDUCE_JOB: (5, partial(GearmanSession.submit_reduce, background=False)),
    Type.SUBMIT_REDUCE_JOB_BACKGROUND: (5, partial(GearmanSession.submit_reduce, background=True)),
    Type.GET_STATUS: (1, GearmanSession.get_status),
    Type.GET_STATUS_UNIQUE: (1, GearmanSession.get_status_unique),
    Type.OPTION_REQ: (1, GearmanSession.set_option),
    Type.SET_CLIENT_ID: (1, GearmanSession.set_client_id),
    Type.ECHO_REQ: (1, GearmanSession.echo),
    Type.CAN_DO: (1, GearmanSession.can_do),
    Type.CAN_DO_TIMEOUT: (2, GearmanSession.can_do),
    Type.CANT_DO: (1, GearmanSession.cant_do),
    Type.RESET_ABILITIES: (0, GearmanSession.reset_abilities),
    Type.PRE_SLEEP: (0, GearmanSession.pre_sleep),
    Type.GRAB_JOB: (0, GearmanSession.grab),
    Type.GRAB_JOB_UNIQ: (0, partial(GearmanSession.grab, with_unique=True)),
    Type.GRAB_JOB_ALL: (0, partial(GearmanSession.grab, with_unique=True, with_reducer=True)),
    **{type: (2, partial(GearmanSession.work, type=type)) for type in _REPORTS},
}
