"""Memory that a worker shares with its supervisor, which must know what it does without asking it.

A task may hold the GIL for an hour, or kill the process. The board lets the supervisor see which task
that is, take back the tasks behind it, and rescue the results before it.

A *position* counts the tasks that one worker has been sent. Before it starts one, the worker writes
`CURSOR` and then reads `SKIP`. To take tasks back, the supervisor writes `SKIP` and then reads `CURSOR`:
whatever lies beyond that cursor is sure to see the new `SKIP`, and will not run.
"""

import io
import marshal
import mmap
import os
import tempfile
import time

from pyqs.wire.messages import Outcome

(
    PHASE,
    CURSOR,  # the position of the task that runs, or ran last
    ID_OFFSET,  # that task's id less its position
    TIMEOUT_MS,  # that task's, or 0
    RECEIVED,  # the position after the last task in hand
    SKIP,  # positions below this are not to be started
    START_BY_MS,  # by when the worker expects to have started all that it has
    REPORTED,  # the server has heard of all positions below this
    RUN,  # which server's run all this is about
    UNWATCHED,  # the supervisor is asleep, and wants the bell rung when work begins
    _SPOOL_END,
    _SPOOL_EPOCH,
) = range(12)

IDLE, LOADING, INITIALIZING, WORKING, FINALIZING = range(5)

_SPOOL_START, _SIZE = 128, 512 * 1024


def now_ms() -> int:
    return time.monotonic_ns() // 1_000_000


def new_board_file() -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("pyqs-board")
    else:
        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, _SIZE)
    return fd


class Board:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE)
        self.cells = memoryview(self._memory)[:_SPOOL_START].cast("q")

    def spool(self, outcome: Outcome) -> None:
        """Keep a copy of a result that has not been sent. When there is no room, older copies make way."""
        record = marshal.dumps(outcome)
        start = _SPOOL_START + self.cells[_SPOOL_END]
        if start + len(record) > _SIZE:
            self.clear_spool()
            start = _SPOOL_START
        self._memory[start : start + len(record)] = record
        self.cells[_SPOOL_END] = start + len(record) - _SPOOL_START

    def clear_spool(self) -> None:
        self.cells[_SPOOL_END] = 0
        self.cells[_SPOOL_EPOCH] += 1

    def salvage(self) -> list[Outcome]:
        epoch = self.cells[_SPOOL_EPOCH]
        data = self._memory[_SPOOL_START : _SPOOL_START + self.cells[_SPOOL_END]]
        if epoch != self.cells[_SPOOL_EPOCH]:
            return []  # it was overwritten as we read, so the worker is not stuck after all
        records, outcomes = io.BytesIO(data), []
        while records.tell() < len(data):
            outcomes.append(marshal.load(records))
        return outcomes

    def take_back(self) -> tuple[int, int]:
        """The span of positions that the worker will now never start."""
        stop = self.cells[SKIP] = max(self.cells[SKIP], self.cells[RECEIVED])
        time.sleep(0.0002)  # Python has no memory fence; this is far longer than any write takes to show
        return self.cells[CURSOR] + 1, stop
