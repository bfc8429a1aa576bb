"""`pyqs.current()`: the running task, and its way back into the cluster."""

import math
import threading
from typing import TYPE_CHECKING

from pyqs.client.client import Client
from pyqs.client.executor import Executor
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
            if not scope.executor:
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


class TaskClient(Client):
    def __init__(self, link: Link, scope: Scope) -> None:
        self._scope = scope
        self._lent = False
        self._lending = threading.Lock()
        super().__init__(link, f"a task on {scope.host}", packer=_TaskPacker(scope), inside=scope.worker)

    def before_waiting(self) -> None:
        with self._lending:
            if not self._lent and self.pending:
                self._lent = True
                self._scope.on_end.append(self._task_ended)
                self.link.tell("lend", *self._scope.worker)

    def after_waiting(self) -> None:
        with self._lending:
            if self._lent:
                self._lent = False
                self._scope.on_end.remove(self._task_ended)
                self.link.ask("reclaim", *self._scope.worker)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        """It serves the worker's later tasks too, so `with` only waits for what was submitted."""
        if cancel_futures:
            self.withdraw_all()
        if wait:
            self.wait_until_idle()

    def _task_ended(self, succeeded: bool) -> None:
        self._scope.on_end.append(self._task_ended)
        self.after_waiting()
