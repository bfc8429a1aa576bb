"""What the process that runs a task offers to that task. `pyqs.current()` and the file functions stand on it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyqs.errors import UsageError
from pyqs.packing.worlds import Worlds
from pyqs.wire.address import Address
from pyqs.wire.messages import Assignment

if TYPE_CHECKING:
    from pyqs.client.executor import Executor
    from pyqs.wire.redial import Redialler


@dataclass
class Scope:
    host: str
    worker: tuple[str, int]  # (node id, worker number)
    address: Address
    key: str | None
    line: "Redialler"  # to the server, for the calculation thread's own calls
    worlds: Worlds
    scratch: str  # not made yet; removed when this worker ends, however it ends
    node_scratch: str  # shared by the node's workers; removed when the node ends
    task_id: Callable[[], int]
    task: Assignment | None = None  # None during initialization and finalization
    welcome: dict[str, Any] = field(default_factory=dict)  # `Hub.welcome`
    executor: "Executor | None" = None  # made when a task first asks for it
    on_end: list[Callable[[bool], object]] = field(default_factory=list)
    """Called once, last first, when the running task ends, with whether it succeeded. Raising fails the task."""

    def end(self, *, succeeded: bool) -> None:
        while self.on_end:
            with contextlib.nullcontext() if succeeded else contextlib.suppress(Exception):
                self.on_end.pop()(succeeded)


_scope: Scope | None = None


def set_scope(scope: Scope | None) -> None:
    global _scope
    _scope = scope


def find_scope() -> Scope | None:
    return _scope


def get_scope(what: str) -> Scope:
    if not _scope:
        raise UsageError(f"{what} works only inside a task")
    return _scope
