"""The future of one task."""

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import TYPE_CHECKING, Any, TypeVar

from pyqs.packing import failures, parcel
from pyqs.wire.messages import Failure

if TYPE_CHECKING:
    from pyqs.client.client import Client

T = TypeVar("T")


class _LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A `threading.Condition` costs more than all the rest of a submit, and nobody waits on most futures."""

    __slots__ = ("_condition",)

    def wait(self, timeout: float | None) -> None:
        if not hasattr(self, "_condition"):
            self._condition = threading.Condition(self)
        self._condition.wait(timeout)

    def notify_all(self) -> None:
        if hasattr(self, "_condition"):
            self._condition.notify_all()


class TaskFuture(Future[T]):
    """Only the server knows whether the task has begun, so `cancel` and `running` ask it."""

    def __init__(self, client: "Client", number: int) -> None:
        self._condition: Any = _LazyCondition()
        self._state = PENDING
        self._result = self._exception = None
        self._watchers: list[Any] = []
        self._done_callbacks: list[Callable[[Future[T]], object]] = []
        self._client, self.number = client, number

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        """`wait` and `as_completed` reach for this when they are about to wait."""
        if self._state == PENDING:
            self._client.before_waiting()
        return self._watchers

    def result(self, timeout: float | None = None) -> T:
        if self._state == PENDING:
            self._client.before_waiting()
        try:
            return super().result(timeout)
        finally:
            self._client.after_waiting()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == PENDING:
            self._client.before_waiting()
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self._state == PENDING:
            self._client.before_waiting()  # which is how asyncio waits
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        if self._state == PENDING and self._client.stop(self.number, "withdraw"):
            super().cancel()
        return self.cancelled()

    def running(self) -> bool:
        return self._state == PENDING and self._client.is_running(self.number)

    def deliver(self, offset: int, count: int, data: bytes, failure: Any) -> bool:
        """Take the task's one outcome. Returns True: nothing more is to come."""
        if failure:
            self.fail(failures.unpack(data, Failure(*failure)), cancelled=failure[0] == "cancelled")
            return True
        try:
            value = parcel.load(data)
        except Exception as problem:
            self.set_exception(failures.unloadable_result(problem))
        else:
            self.set_result(value)
        return True

    def fail(self, error: BaseException, *, cancelled: bool = False) -> None:
        if cancelled or self.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_exception(error)
