"""`pyqs.current()`: the running task, and its way back into the cluster."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from pyqs.client.client import Client, Waiting
from pyqs.client.executor import Executor
from pyqs.client.future import TaskFuture
from pyqs.client.scope import Scope, get_scope
from pyqs.packing.packer import Packer
from pyqs.packing.pickler import Name
from pyqs.wire.blobs import Cargo
from pyqs.wire.link import Link
from pyqs.wire.messages import number_of
from pyqs.wire.remote_link import RemoteLink

if TYPE_CHECKING:
    from pyqs.client.tuples import TupleSpace

_lock = threading.Lock()


class Current:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.id = number_of(scope.task_id()) if scope.task else 0
        self.attempt = scope.task[6] if scope.task else 1  # counted from 1
        self.node = scope.host

    @property
    def cluster(self) -> Executor:
        """An executor on the same nodes. While this task waits for one of its futures, it frees its cpus."""
        scope = self._scope
        with _lock:
            if not (scope.executor and scope.executor._client.is_open):  # a forked process needs its own
                link = RemoteLink(scope.address, scope.key, math.inf)
                link.open(wait=True)
                scope.executor = Executor(TaskClient(link, scope))
            return scope.executor

    @property
    def space(self) -> "TupleSpace":
        return self.cluster.space


def current() -> Current:
    return Current(get_scope("pyqs.current()"))


class _TaskPacker(Packer):
    """A task's own context already holds all that its children can name."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._worlds = scope.worlds
        self._cargo = Cargo()

    def context_cargo(self, names: tuple[Name, ...]) -> Cargo:
        if self._cargo.refs != self._worlds.refs:
            self._cargo = Cargo.of(map(self._worlds.fetch, self._worlds.refs))
        return self._cargo


class _Loan(Waiting):
    """While anything in a task waits for that task's children, its cpus are lent to them."""

    def __init__(self, client: Client, scope: Scope) -> None:
        self._client, self._scope = client, scope
        self._lock = threading.Lock()
        self._waiters = 0
        self._lent = False

    def __enter__(self) -> None:
        with self._lock:
            self._waiters += 1
            if not self._lent and self._client.pending:
                self._lent = True
                self._client.link.tell("lend", *self._scope.worker)
                if self._take_back not in self._scope.on_end:
                    self._scope.on_end.append(self._take_back)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waiters -= 1
        if not self._waiters and not self._client.is_delivering:
            self._take_back()

    def _take_back(self, _succeeded: bool = True) -> None:
        with self._lock:
            if not self._lent:
                return
            self._lent = False
            answer = self._client.link.question("reclaim", *self._scope.worker)
        answer.result()


class _Watchers(list[Any]):
    """`concurrent.futures.wait` and `as_completed` put themselves in this list for as long as they wait."""

    def __init__(self, loan: Waiting) -> None:
        self._loan = loan

    def append(self, waiter: Any) -> None:
        self._loan.__enter__()
        super().append(waiter)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._loan.__exit__(None)


class _ChildFuture(TaskFuture[Any]):
    def _new_waiters(self) -> list[Any]:
        return _Watchers(self._client.waiting)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """This is how asyncio and joblib wait."""
        self._client.waiting.__enter__()
        super().add_done_callback(fn)
        super().add_done_callback(lambda _: self._client.waiting.__exit__(None))


class TaskClient(Client):
    future_class = _ChildFuture

    def __init__(self, link: Link, scope: Scope) -> None:
        super().__init__(link, packer=_TaskPacker(scope), inside=scope.worker)
        self.waiting = _Loan(self, scope)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        """It serves the worker's later tasks too, so `with` only waits for what was submitted."""
        if cancel_futures:
            self.withdraw_all()
        if wait:
            self.wait_until_idle()
