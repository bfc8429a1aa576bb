"""Several pieces on their way at once. With one, each stage of the path would wait for all the others."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pyqs.client.scope import Scope
from pyqs.files.trees import Cursor
from pyqs.wire.redial import Redialler

Ask = Callable[..., Any]
"""Calls a method of the server's `Depot`."""

_LANES = 4
_PIECES_WORTH_A_LANE = 4

turn = threading.RLock()
"""A task may have threads, and its line to the server takes one call at a time."""


def asker(scope: Scope) -> Ask:
    return partial(scope.line.call, "ask_depot")


def move(scope: Scope, cursors: Sequence[Cursor], move_piece: Callable[[Ask, Cursor], object]) -> None:
    """Call `move_piece` for every cursor, in any order."""
    pending = deque(cursors)

    def work(line: Redialler) -> None:
        try:
            while cursor := _take(pending):
                move_piece(partial(line.call, "ask_depot"), cursor)
        finally:
            pending.clear()  # after a failure, the other lanes stop too

    is_dialled = isinstance(scope.line, Redialler)  # not in a test run
    more = min(_LANES - 1, len(cursors) // _PIECES_WORTH_A_LANE) if is_dialled else 0
    lines = [Redialler(scope.address, scope.key, scope.line.patience) for _ in range(more)]
    try:
        with ThreadPoolExecutor(_LANES) as threads:
            others = threads.map(work, lines)
            work(scope.line)
            list(others)
    finally:
        for line in lines:
            line.close()


def _take(pending: deque[Cursor]) -> Cursor | None:
    try:
        return pending.popleft()
    except IndexError:
        return None
