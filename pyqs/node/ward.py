"""One worker as its supervisor sees it: through the board, and without the worker's help."""

import os
from collections.abc import Callable
from typing import Any

from pyqs.node import board as at
from pyqs.node.board import Board, new_board_file, now_ms
from pyqs.node.forwarding import Tap
from pyqs.node.signals import describe_exit
from pyqs.wire.messages import Failure

_SALVAGE_AFTER = 0.05


class Ward:
    def __init__(self, number: int, tell: Callable[..., None], kill: Callable[[int], None]) -> None:
        self.number, self._tell, self._kill = number, tell, kill
        board_file = new_board_file()
        self._board = Board(board_file)
        self.cells = self._board.cells
        self.cells[at.CURSOR] = -1
        self.taps = [Tap(stream, self._running_task) for stream in ("stdout", "stderr")]
        self._worker_fds = [board_file, *(tap.writing_end for tap in self.taps)]
        self.stopped_for: float | None = None
        self._doomed: list[range] = []
        self._verdict: tuple[int, Failure | None] | None = None  # set once we have killed it
        self._seen = (-1, 0)
        self._on_task = 0.0
        self._salvaged = False

    def spawn(self, spawn: Callable[[int, list[int]], None], bell: int) -> None:
        spawn(self.number, [*self._worker_fds, bell])
        for fd in self._worker_fds:
            os.close(fd)

    def look(self, elapsed: float, grace: float) -> bool:
        """Enforce what is due. Returns whether there is reason to look again soon."""
        cells = self.cells
        phase, seen = cells[at.PHASE], (cells[at.CURSOR], cells[at.TIMEOUT_MS])
        cursor, timeout_ms = seen
        moved = seen != self._seen
        self._seen = seen
        self._on_task, self._salvaged = (0, False) if moved else (self._on_task + elapsed, self._salvaged)
        self._doomed = [span for span in self._doomed if span.stop > max(cursor, cells[at.REPORTED])]
        if self.stopped_for is not None:
            self.stopped_for += elapsed
            if self.stopped_for > grace:
                self.kill()
        if phase == at.WORKING:
            if any(cursor in span for span in self._doomed):
                self.kill()
            elif timeout_ms and self._on_task * 1000 >= timeout_ms:
                self.kill(Failure("timeout", "TaskTimeout", f"ran past its timeout of {timeout_ms / 1000:g} s"))
            if max(cursor + 1, cells[at.SKIP]) < cells[at.RECEIVED] and now_ms() > cells[at.START_BY_MS]:
                self.take_back()
            if self._on_task > _SALVAGE_AFTER and cells[at.REPORTED] < cursor and not self._salvaged:
                self._salvaged = True
                self._salvage()
        return moved or phase != at.IDLE or self.stopped_for is not None

    def take_back(self) -> None:
        self._report("taken_back", *self._board.take_back())

    def cancel(self, start: int, stop: int) -> None:
        """These positions must not run, whether they have begun, are in hand or are still on their way."""
        self._doomed.append(range(start, stop))
        if self.cells[at.SKIP] < stop:
            self.cells[at.SKIP] = stop
            self.take_back()

    def kill(self, failure: Failure | None = None) -> None:
        if not self._verdict:
            self._verdict = self._seen[0], failure
            self._kill(self.number)

    def ended(self, status: int | None) -> None:
        """Report its end. With no status, it died along with the forker, through no fault of its task."""
        position, failure = self._verdict or (self.cells[at.CURSOR], None)
        if status is not None and not self._verdict and self.cells[at.PHASE] == at.WORKING:
            failure = Failure("crashed", "WorkerCrashed", f"crashed its worker, which {describe_exit(status)}")
        self._salvage()
        self._report("worker_ended", position, failure and tuple(failure))

    @property
    def was_killed(self) -> bool:
        return self._verdict is not None

    def _salvage(self) -> None:
        if outcomes := self._board.salvage():
            self._report("salvaged", outcomes)

    def _report(self, method: str, *args: Any) -> None:
        self._tell(method, self.cells[at.RUN], self.number, *args)

    def _running_task(self) -> tuple[int, str | None]:
        return max(0, self.cells[at.CURSOR] + self.cells[at.ID_OFFSET]), None
