"""The future of one task."""

import _thread
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from pyqs.packing import failures, parcel
from pyqs.wire.messages import Failure

if TYPE_CHECKING:
    from pyqs.client.client import Client

T = TypeVar("T")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as a future uses. Making a real one costs as much as all else in a submit."""

    sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        alarm = _thread.allocate_lock()
        alarm.acquire()
        self.sleepers += (alarm,)
        self.release()
        try:
            alarm.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self.sleepers = tuple([each for each in self.sleepers if each is not alarm])

    def notify_all(self) -> None:
        if sleepers := self.sleepers:
            self.sleepers = ()
            for alarm in sleepers:
                alarm.release()


class TaskFuture(Future[T]):
    """Only the server knows whether the task has begun, so `cancel` and `running` ask it."""

    _is_collecting = _is_watched = False
    _offered: Any = None

    def __init__(self, client: "Client", number: int) -> None:
        self._condition: Any = _Condition()
        self._state = PENDING
        self._result = self._exception = None
        self._client, self.number = client, number

    # Few futures need these two lists, and the garbage collector would walk them again and again.

    @cached_property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        self._is_watched = True
        return self._new_waiters()

    @cached_property
    def _done_callbacks(self) -> list[Callable[[Future[T]], object]]:
        self._is_watched = True
        return []

    def _new_waiters(self) -> list[Any]:
        return []

    def set_result(self, result: T) -> None:
        with self._condition:
            if self._state == PENDING and not self._is_watched:
                self._result, self._state = result, FINISHED
                self._condition.notify_all()
                return
        super().set_result(result)

    def result(self, timeout: float | None = None) -> T:
        if self._state == PENDING:
            with self._client.waiting:
                if timeout is None:
                    self._collect()
                super().exception(timeout)
        if self._exception is not None:  # the base class takes an exception whose length is 0 for none
            raise self._exception
        return self._result if self._state == FINISHED else super().result()  # type: ignore[return-value]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != PENDING:
            return super().exception()
        with self._client.waiting:
            return super().exception(timeout)

    def cancel(self) -> bool:
        if self._state == PENDING and self._client.stop(self.number, "withdraw"):
            super().cancel()
        return self.cancelled()

    def running(self) -> bool:
        return self._state == PENDING and self._client.is_running(self.number)

    def offer(self, message: Any) -> bool:
        """Give the outcome to the one thread that waits for it, if there is one. That saves a thread switch."""
        with self._condition:
            if self._is_collecting and len(self._condition.sleepers) == 1 and not self._is_watched:
                self._offered = message
                self._condition.notify_all()
                return True
        return False

    def _collect(self) -> None:
        message = None
        try:
            with self._condition:
                if self._state != PENDING or self._is_collecting:
                    return
                try:
                    self._is_collecting = True
                    self._condition.wait()
                finally:
                    self._is_collecting = False
                    message, self._offered = self._offered, None
            if message:
                self._client.deliver_here(self, message)
        except BaseException:  # an interrupt, after which the future must still end
            if message:
                self._client.put_back(message)
            raise

    def deliver(self, offset: int, count: int, data: bytes, failure: Any) -> bool:
        """Take the task's one outcome. Returns True: nothing more is to come."""
        if self._state == FINISHED:
            return True  # put back after all
        if failure:
            self.fail(failures.unpack(data, Failure(*failure)), cancelled=failure[0] == "cancelled")
            return True
        try:
            value = parcel.load(data)
        except failures.LOAD_ERRORS as problem:
            self.set_exception(failures.unloadable_result(problem))
        else:
            self.set_result(value)
        return True

    def fail(self, error: BaseException, *, cancelled: bool = False) -> None:
        if cancelled or self.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        elif not self.done():
            self.set_exception(error)
