"""One owner of tasks: it sends them, and a thread of its own hands their outcomes to futures and maps."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

from pyqs.client.console import Console, LogLevelWatch
from pyqs.client.dependencies import Dependencies
from pyqs.client.future import TaskFuture
from pyqs.errors import ClusterBroken, Error, UsageError
from pyqs.packing import failures
from pyqs.packing.packer import Packer
from pyqs.task import Terms
from pyqs.wire.blobs import Blob
from pyqs.wire.link import Link
from pyqs.wire.messages import SINGLE, Failure
from pyqs.wire.session import Notice

if TYPE_CHECKING:
    from pyqs.client.tuples import TupleSpace

log = logging.getLogger("pyqs")

_SHUT_DOWN = "cannot schedule new futures after shutdown"
_Message = tuple[Notice, tuple[Blob, ...]]

MakeKey = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any] | None, str], bytes | None]
"""Gives the key under which a journal knows a call in a context."""


class Recipient(Protocol):
    """What waits for the outcomes of one submission."""

    def deliver(self, offset: int, count: int, data: bytes, failure: Any) -> bool:
        """Returns True when the last has come."""

    def fail(self, error: BaseException, *, cancelled: bool = False) -> None: ...


class Waiting:
    """Entered by every thread that waits for outcomes."""

    was_interrupted = False  # by Ctrl-C, and nothing has been submitted or waited for since

    def __enter__(self) -> None:
        self.was_interrupted = False

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.was_interrupted = kind is KeyboardInterrupt


class Client:
    future_class: type[TaskFuture[Any]] = TaskFuture

    def __init__(
        self,
        link: Link,
        *,
        packer: Packer | None = None,
        console: Console | None = None,
        inside: tuple[str, int] | None = None,
    ) -> None:
        self.link, self.packer = link, packer or Packer()
        self.make_key: MakeKey | None = None
        self.on_close: Callable[[bool], object] = lambda in_order: link.close()
        self.pending: dict[int, Recipient] = {}
        self.appetite = 0  # how many tasks the workers ask for at a time; known once something watches
        self.arriving_blobs: tuple[Blob, ...] = ()  # of the outcomes that are being handed out
        self.chore_failure: BaseException | None = None
        self._console = console or Console()
        self._dependencies = Dependencies(self)
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._closed = threading.Event()
        self._next_number = 1
        self._refusal: BaseException | None = None
        self._thread = threading.Thread(target=self._deliver, name="pyqs-results", daemon=True)
        self._awaits_idle = False
        self.waiting = Waiting()
        _clients.add(self)
        link.on_notice = self._route
        link.tell("own", False, inside)
        self._log_level = LogLevelWatch(link)
        self._thread.start()

    def submit(
        self,
        terms: Terms,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
    ) -> TaskFuture[Any]:
        data, cargo, inputs = self.packer.pack_call(function, args, kwargs)
        future: TaskFuture[Any] = self.future_class(self, 0)
        number = future.number = self.register(future, 1)
        note = getattr(function, "__name__", None)
        key = self.make_key(function, args, kwargs, cargo.refs[0]) if self.make_key else None
        submission = (number, 1, SINGLE, data, cargo.refs, terms, note, key)
        if inputs:
            self._dependencies.hold(submission, cargo, inputs)
        else:
            self.link.add("submit", submission, cargo)
        return future

    def register(self, recipient: Recipient, count: int) -> int:
        """The first of `count` task numbers, whose outcomes are to go to `recipient`."""
        with self._lock:
            self.check_open()
            self._log_level.check()
            self.waiting.was_interrupted = False
            number = self._next_number
            self._next_number += count
            self.pending[number] = recipient
        return number

    def stop(self, number: int, method: str) -> bool:
        """Have the server "withdraw" a task that has not begun, or "cancel" it in any case."""
        if self._dependencies.drop(number):
            return True
        with contextlib.suppress(Error):
            return bool(self.link.ask(method, [(number, 1)]))
        return False

    def is_running(self, number: int) -> bool:
        with contextlib.suppress(Error):
            return bool(self.link.ask("is_running", number))
        return False

    def stop_all(self, spans: list[tuple[int, int]], method: str) -> None:
        """Like `stop`, for (first number, count) pairs, without waiting for the answer."""
        self.link.tell(method, self._drop_unsent(spans))

    def withdraw_all(self) -> None:
        """When this returns, the futures that will never run are cancelled."""
        spans = [(number, getattr(each, "count", 1)) for number, each in self.pending.copy().items()]
        with contextlib.suppress(Error):
            self.link.ask("withdraw", self._drop_unsent(spans))
            self.link.catch_up()  # the outcomes are sent at the end of the turn that has answered
        caught_up = threading.Event()
        self.post("set", caught_up)
        while not (self.is_delivering or self._closed.is_set() or caught_up.wait(0.1)):
            pass

    @property
    def is_open(self) -> bool:
        return not self._refusal

    def check_open(self) -> None:
        if self._refusal:
            raise self._refusal.with_traceback(None)

    def deliver_here(self, future: TaskFuture[Any], message: _Message) -> None:
        """What the delivery thread would do, for an outcome that `TaskFuture.offer` has taken."""
        future.deliver(*message[0][1][0][1:])
        self.pending.pop(future.number, None)
        if self._awaits_idle:
            self.post("nothing")  # so that the delivery thread looks at `pending` again

    def put_back(self, message: _Message) -> None:
        self._inbox.put(message)

    def post(self, *notice: Any) -> None:
        """Have the delivery thread act on a notice of our own."""
        self._inbox.put((notice, ()))

    @cached_property
    def space(self) -> "TupleSpace":
        from pyqs.client.tuples import TupleSpace

        return TupleSpace(self.link, self.packer)

    def wait_until_idle(self) -> None:
        with self.waiting, self._idle:
            self._awaits_idle = True
            self._idle.wait_for(lambda: not self.pending)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        self._refuse(RuntimeError(_SHUT_DOWN))
        if self.waiting.was_interrupted or _is_handling_interrupt():
            self.abort()  # Ctrl-C does not reach the workers, and the user does not want to wait for them
            return
        if cancel_futures:
            self.withdraw_all()
        self.post("close")
        if wait and not self.is_delivering:
            try:
                self._closed.wait()
            except KeyboardInterrupt:
                self.abort()
                raise

    def abort(self) -> None:
        """End everything now, running tasks too."""
        self.post("lost", CancelledError())
        if not self.is_delivering:
            self._closed.wait()

    @property
    def is_delivering(self) -> bool:
        """Whether the caller is a callback, which must not wait for the thread that it runs on."""
        return threading.current_thread() is self._thread

    def _drop_unsent(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Cancel the tasks that still wait here for their inputs. Returns the rest, which the server has."""
        return [span for span in spans if not self._dependencies.drop(span[0])]

    def _disown(self) -> None:
        """A forked child has a copy of the client, but none of its threads."""
        self._refusal = self.link.error = UsageError("a forked process cannot use its parent's cluster")
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._closed.set()

    def _route(self, notice: Notice, blobs: tuple[Blob, ...]) -> None:
        alone = self.pending.get(notice[1][0][0]) if notice[0] == "outcomes" and len(notice[1]) == 1 else None
        if not (isinstance(alone, TaskFuture) and alone.offer((notice, blobs))):
            self._inbox.put((notice, blobs))

    def _refuse(self, error: BaseException) -> None:
        with self._lock:
            self._refusal = self._refusal or error

    def _deliver(self) -> None:
        closing, in_order = False, True
        while not (closing and not self.pending):
            notice, self.arriving_blobs = self._inbox.get()
            if notice[0] == "outcomes":
                self._hand_out(notice[1])
            elif notice[0] in ("close", "lost"):
                closing = self._awaits_idle = True
                if notice[0] == "lost":
                    in_order = False
                    self._fail_all(notice[1])
                self._refuse(RuntimeError(_SHUT_DOWN))
            else:
                self._heed(notice)
            notice = self.arriving_blobs = ()
            if self._awaits_idle and not self.pending:
                with self._idle:
                    self._idle.notify_all()
        try:
            if "space" in vars(self):
                self.space.end_notifications()
            self.on_close(in_order)
            while not self._inbox.empty():  # the last of the tasks' output
                self._heed(self._inbox.get()[0])
        finally:
            self._closed.set()

    def _hand_out(self, deliveries: list[Any]) -> None:
        pending = self.pending
        for number, offset, count, data, failure in deliveries:
            if recipient := pending.get(number):
                try:
                    complete = recipient.deliver(offset, count, data, failure)
                except BaseException:  # a callback raised SystemExit, or somebody else had set the future
                    log.exception("could not deliver the outcome of task %d", number)
                    complete = True
                if complete:
                    pending.pop(number, None)

    def _heed(self, notice: Notice) -> None:
        match notice:
            case "output", host, records:
                self._console.show(host, records)
            case "demand", _, _, appetite, _:
                self.appetite = appetite
            case "set", event:
                event.set()
            case "warning", text:
                log.warning("%s", text)
            case "chore_failed", _, data, failure:
                self.chore_failure = failures.unpack(data, Failure(*failure))
                log.error("%s", failures.describe(Failure(*failure)))
            case "failed", number, error, cancelled if number in self.pending:
                self.pending.pop(number).fail(error, cancelled=cancelled)

    def _fail_all(self, error: BaseException) -> None:
        cancelled = isinstance(error, CancelledError)
        if not cancelled:
            error = ClusterBroken(str(error))
            error.__cause__ = self.chore_failure
        self._refuse(RuntimeError(_SHUT_DOWN) if cancelled else error)
        while self.pending:
            self.pending.popitem()[1].fail(error, cancelled=cancelled)


def _is_handling_interrupt() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _disown_all() -> None:
    for client in _clients:
        client._disown()


_clients: WeakSet[Client] = WeakSet()
os.register_at_fork(after_in_child=_disown_all)
