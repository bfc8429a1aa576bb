"""A worker inside the server's process: a real `Calculator`, on a line that is no socket."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

from pyqs.client.current import TaskClient
from pyqs.client.executor import Executor
from pyqs.client.scope import Scope, find_scope, set_scope
from pyqs.node import board as at
from pyqs.node.calculator import Calculator
from pyqs.packing.worlds import Worlds
from pyqs.server.hub import Hub
from pyqs.server.records import NodeRecord
from pyqs.testing.line import LocalLine
from pyqs.wire import blobs
from pyqs.wire.messages import Assignment, Chore, Failure, Outcome

if TYPE_CHECKING:
    from pyqs.wire.redial import Redialler

_thread = threading.local()


class LocalWorker:
    """It takes one task at a time. Make it on the loop's thread."""

    def __init__(self, hub: Hub, node: NodeRecord, number: int, scratch: str, *, initialized: int) -> None:
        board_file = at.new_board_file()
        board = at.Board(board_file)
        os.close(board_file)
        self._line, self._position, worlds = LocalLine(hub), 0, _OwnWorld(blobs.find)
        self.scope = Scope(
            host=node.host,
            worker=(node.id, number),
            address=hub.address,
            key=None,
            line=cast("Redialler", LocalLine(hub)),
            worlds=worlds,
            scratch=os.path.join(scratch, f"worker-{number}"),
            node_scratch=scratch,
            task_id=lambda: board.cells[at.CURSOR] + board.cells[at.ID_OFFSET],
            welcome=self._line.call("attach", node.id, number, initialized),
        )
        self.scope.executor = Executor(TaskClient(hub.link(), self.scope))
        self.record = node.workers[number]
        self._calculator = Calculator(board, worlds, self.scope)

    def ask(self, *, parking: bool) -> Future[Any]:
        """(kind, contents, seconds parked), as `exchange` answers. With `parking`, not before there is work."""
        return self._line.question("exchange", [], self._position, self._position, 1, parking)

    def calculate(self, task: Assignment) -> list[Outcome]:
        self._calculator.forget_blobs()
        _thread.scope = self.scope
        try:
            self._calculator.calculate(task, self._position)
        finally:
            del _thread.scope
        self._position += task[1]
        return self._calculator.collect()[0]

    def hand_in(self, outcomes: list[Outcome]) -> None:
        self._line.call("exchange", outcomes, self._position, self._position, 0, False)

    def do_chores(self, kind: str, chores: list[Chore]) -> Failure | None:
        for chore in chores:
            if failed := self._calculator.chore(chore):
                self._line.call("chore_failed", kind, failed[0], tuple(failed[1]))
                return failed[1]
        return None

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Only meanwhile is this process inside a task: to a hook, `pyqs.current()` must fail as it would."""
        outer = find_scope()
        set_scope(cast(Scope, _ScopeOfThread(self.scope)))
        try:
            yield
        finally:
            set_scope(outer)


class _ScopeOfThread:
    """Real workers have a process each, and so one scope. Here nested tasks have only a thread each."""

    def __init__(self, default: Scope) -> None:
        vars(self)["_default"] = default  # for threads that a task starts

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "scope", self._default), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(getattr(_thread, "scope", self._default), name, value)


class _OwnWorld(Worlds):
    """The user's modules here are the originals, so there is nothing to install."""

    def enter(self, context_id: str) -> None:
        self._context = self.fetch(context_id)  # kept alive for the task's children, which refer to it
        self.context_id, self.refs = context_id, (context_id,)
