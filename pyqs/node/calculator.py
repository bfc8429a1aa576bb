"""A worker's calculation thread: unpickle a task, call it, pickle what came of it."""

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CoroutineType
from typing import Any

from pyqs.client.scope import Scope
from pyqs.node.board import CURSOR, ID_OFFSET, SKIP, TIMEOUT_MS, Board
from pyqs.packing import calls, failures, parcel
from pyqs.packing.pickler import ResultPickler
from pyqs.packing.worlds import Worlds
from pyqs.wire.blobs import Blob
from pyqs.wire.messages import SINGLE, Assignment, Chore, Failure, Outcome

_FUNCTIONS_KEPT = 8
_NOTHING = pickle.dumps(None)


class _NeverBegan(Exception):
    """Wraps the error that unpickling a task raised."""


@dataclass
class _OpenRun:
    """The results of a run so far, which the connection thread may collect while the run goes on."""

    id: int
    position: int
    values: list[Any] = field(default_factory=list)


class Calculator:
    def __init__(self, board: Board, worlds: Worlds, scope: Scope) -> None:
        self._board, self._cells, self._worlds, self._scope = board, board.cells, worlds, scope
        self._pickler = ResultPickler()
        self._functions: dict[bytes, Callable[..., Any]] = {}
        self._pid = os.getpid()
        self._event_loop: Any = None
        self._finished: deque[Outcome] = deque()
        self._blobs: dict[str, Blob] = {}  # of the finished outcomes
        self._floor = 0  # nothing more will come of the positions below this
        self._run: _OpenRun | None = None
        self._run_lock = threading.Lock()

    def calculate(self, task: Assignment, position: int) -> None:
        cells = self._cells
        cells[ID_OFFSET] = task[0] - position
        cells[CURSOR] = position
        if position >= cells[SKIP]:
            self._scope.task = task
            if task[2] == SINGLE:
                self._single(task)
            else:
                self._whole_run(task, position)
            cells[TIMEOUT_MS] = 0
        self._floor = position + task[1]

    def collect(self) -> tuple[list[Outcome], list[Blob], int]:
        """(outcomes, their blobs, the floor). Either thread may call this."""
        with self._run_lock:
            floor = self._floor
            if self._run:
                floor = self._close_part(self._run)
            outcomes = [self._finished.popleft() for _ in range(len(self._finished))]
            refs = {ref for outcome in outcomes for ref in outcome[3]} if self._blobs else ()
            return outcomes, [self._blobs[ref] for ref in refs], floor

    def forget_blobs(self) -> None:
        """For when every outcome has been handed in."""
        self._blobs.clear()

    @property
    def has_outcomes(self) -> bool:
        run = self._run
        return bool(self._finished or (run and run.values))

    def chore(self, chore: Chore) -> tuple[bytes, Failure] | None:
        """Run an initialization or finalization task. Its result is of no interest, only its failure."""
        data, refs = chore
        self._scope.task = None
        try:
            function, args, kwargs = self._load(data, refs[0])
            self._complete(function(*args, **(kwargs or {})))
        except BaseException as error:
            return self._failure(error)
        return None

    def _single(self, task: Assignment) -> None:
        task_id, _, _, data, refs, timeout = task[:6]
        try:
            function, args, kwargs = self._load(data, refs[0])
            if timeout:
                self._cells[TIMEOUT_MS] = _milliseconds(timeout)
            result = self._pack(self._complete(function(*args, **kwargs) if kwargs else function(*args)))
        except BaseException as error:
            self._fail(task_id, error)
            return
        outcome = (task_id, 1, result, self._take_refs() if self._pickler.cargo else (), None)
        self._finished.append(outcome)
        if not outcome[3]:
            self._board.spool(outcome)

    def _whole_run(self, task: Assignment, position: int) -> None:
        task_id, count, offset, data, _, timeout = task[:6]
        try:
            function, items = self._load_run(data)
        except BaseException as error:
            for index in range(count):
                self._fail(task_id + index, error)
            return
        cells, on_end, plain = self._cells, self._scope.on_end, calls.SMALL_ATOMS
        if timeout:
            cells[TIMEOUT_MS] = _milliseconds(timeout)
        run = self._run = _OpenRun(task_id, position)
        keep = run.values.append
        for cursor, item in enumerate(items[offset : offset + count], position):
            cells[CURSOR] = cursor
            if cursor < cells[SKIP]:
                break
            try:
                value = function(item)
                if type(value) not in plain or on_end:
                    value = self._complete(value)
                    value = value if calls.is_plain(value) else [self._pack(value)]
                    if self._pickler.cargo:  # a large result is an outcome of its own, with its blobs
                        self._interrupt(run, calls.pack_run_results([value]), None)
                        continue
            except BaseException as error:
                self._interrupt(run, *self._failure(error))
                continue
            keep(value)
        with self._run_lock:
            self._floor = self._close_part(run)
            self._run = None

    def _load(self, data: bytes, context: str) -> Any:
        try:
            self._worlds.enter(context)
            return parcel.load(data, self._worlds.fetch)
        except BaseException as error:
            raise _NeverBegan(error) from None

    def _load_run(self, data: bytes) -> tuple[Callable[[Any], Any], list[Any]]:
        run = calls.unpack_run(data)
        if run.map_id not in self._functions:
            if len(self._functions) >= _FUNCTIONS_KEPT:
                del self._functions[next(iter(self._functions))]
            self._functions[run.map_id] = self._load(run.function, run.context)
        function = self._functions[run.map_id]
        self._load(_NOTHING, run.context)  # other tasks may have come between

        def call(item: Any) -> Any:
            if type(item) is list:
                item = self._load(*item)
            return function(*item) if run.spread else function(item)

        return call if run.spread or run.has_parcels else function, run.items

    def _interrupt(self, run: _OpenRun, data: bytes, failure: Failure | None) -> None:
        """Put one task's own outcome between the results before it and those after."""
        with self._run_lock:
            self._close_part(run)
            self._finished.append((run.id, 1, data, self._take_refs(), failure and tuple(failure)))
            run.id += 1
            run.position += 1

    def _close_part(self, run: _OpenRun) -> int:
        if count := len(run.values):
            self._finished.append((run.id, count, calls.pack_run_results(run.values[:count]), (), None))
            del run.values[:count]
            run.id += count
            run.position += count
        return run.position

    def _complete(self, value: Any) -> Any:
        """What must follow a call that has returned: running it if it is async, and sending its files."""
        if type(value) is CoroutineType:
            import asyncio

            self._event_loop = self._event_loop or asyncio.new_event_loop()
            value = self._event_loop.run_until_complete(value)
        if self._scope.on_end:
            self._scope.end(succeeded=True)
        return value

    def _pack(self, value: object) -> bytes:
        try:
            return self._pickler.parcel(value)
        except Exception as problem:
            raise failures.unpicklable_result(value, problem) from None

    def _fail(self, task_id: int, error: BaseException) -> None:
        data, failure = self._failure(error)
        self._finished.append((task_id, 1, data, self._take_refs(), tuple(failure)))

    def _failure(self, error: BaseException) -> tuple[bytes, Failure]:
        if os.getpid() != self._pid:  # a process that the task forked must not carry on as the worker
            sys.stdout.flush()
            code = error.code if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else int(code is not None))
        self._scope.end(succeeded=False)
        loading = isinstance(error, _NeverBegan)
        return failures.pack(error.args[0] if loading else error, self._pickler, self._scope.host, loading=loading)

    def _take_refs(self) -> tuple[str, ...]:
        blobs = {blob.id: blob for blob in self._pickler.cargo}
        self._pickler.cargo.clear()
        self._blobs |= blobs
        return tuple(blobs)


def _milliseconds(seconds: float) -> int:
    return max(1, int(min(seconds, 1e12) * 1000))
