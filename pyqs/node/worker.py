"""A worker at work: a calculation thread, and a connection thread that speaks for it while it is busy.

With nothing left to do, the calculation thread makes the next exchange itself and parks there, which
saves two thread switches per round trip.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections import deque
from functools import partial
from typing import Any

from pyqs.client.scope import Scope, set_scope
from pyqs.errors import Error
from pyqs.node import board as at
from pyqs.node.appetite import Appetite
from pyqs.node.board import Board, now_ms
from pyqs.node.calculator import Calculator
from pyqs.node.resources import Width
from pyqs.node.settings import NodeSettings
from pyqs.packing.worlds import Worlds
from pyqs.wire import freight
from pyqs.wire.address import Address
from pyqs.wire.blob_cache import BlobCache
from pyqs.wire.blobs import Blob
from pyqs.wire.channel import Channel
from pyqs.wire.messages import Assignment, Chore, Outcome, Setting
from pyqs.wire.redial import Redialler

_FLUSH_SECONDS = 0.02


def scratch_of(node_scratch: str, number: int) -> str:
    return os.path.join(node_scratch, f"worker-{number}")


def _end_forked_child(_succeeded: bool) -> None:
    os._exit(0)


def _unless_refused(outcome: Outcome, refused: dict[str, str]) -> Outcome:
    failed = freight.failure_of(outcome[3], refused)
    return (outcome[0], outcome[1], failed[0], (), tuple(failed[1])) if failed else outcome


class Worker:
    def __init__(self, settings: NodeSettings, scratch: str, number: int, board: Board, bell: int) -> None:
        self._settings, self._number, self._board, self._bell = settings, number, board, bell
        self._cells = board.cells
        address = Address.parse(settings.uri)
        # The supervisor decides when to give up, and then ends this process.
        self._line = Redialler(address, settings.key, math.inf, may_spin=True, greet=self._attach)
        side_line = Redialler(address, settings.key, math.inf)
        worlds = Worlds(BlobCache(side_line.call, scratch).fetch)
        self._scope = Scope(
            host=settings.host or "",
            worker=(settings.id, number),
            address=address,
            key=settings.key,
            line=side_line,
            worlds=worlds,
            scratch=scratch_of(scratch, number),
            node_scratch=scratch,
            task_id=lambda: self._cells[at.CURSOR] + self._cells[at.ID_OFFSET],
        )
        set_scope(self._scope)
        # A process that a task forks must not return into this loop and answer in the worker's name.
        os.register_at_fork(after_in_child=lambda: self._scope.on_end.append(_end_forked_child))
        self._calculator = Calculator(board, worlds, self._scope)
        self._appetite = Appetite()
        self._width = Width()
        self._setting: Setting | None = None
        self._in_hand: deque[tuple[int, list[Assignment], Setting]] = deque()
        self._keys: dict[int, bytes] = {}
        self._exchanging = threading.Lock()
        self._busy = threading.Event()
        self._exchanged_at = time.monotonic()
        self._initialized = 0
        self._server_changed = self._journal_is_the_same = False

    def running_task(self) -> tuple[int, str | None]:
        task = self._scope.task
        return (self._scope.task_id(), task[7]) if task else (0, None)

    def run(self) -> None:
        threading.Thread(target=self._speak_while_busy, name="pyqs-connection", daemon=True).start()
        while self._calculate():
            with self._exchanging:
                if self._in_hand:
                    continue
                self._cells[at.PHASE] = at.IDLE
                kind, contents = self._exchange(idle=True)
                self._board.clear_spool()
                self._calculator.forget_blobs()
                if kind == "tasks":
                    continue
                if kind == "retire" or not self._do_chores(kind, contents) or kind == "finalize":
                    return

    def _calculate(self) -> bool:
        """Run what is in hand. False if this process cannot."""
        calculate = self._calculator.calculate
        self._appetite.start_work()
        while self._in_hand:
            position, tasks, setting = self._in_hand.popleft()
            if setting != self._setting:
                cpus, gpus, log_level = self._setting = setting
                logging.root.setLevel(log_level)
                if not self._width.change(cpus, gpus):
                    return False
            self._cells[at.CURSOR] = position
            self._begin(at.WORKING)
            for task in tasks:
                calculate(task, position)
                position += task[1]
        self._appetite.stop_work()
        return True

    def _begin(self, phase: int) -> None:
        self._cells[at.PHASE] = phase
        if self._cells[at.UNWATCHED]:
            self._cells[at.UNWATCHED] = False
            with contextlib.suppress(BlockingIOError):
                os.write(self._bell, b"!")
        if not self._busy.is_set():
            self._busy.set()

    def _do_chores(self, kind: str, chores: list[Chore]) -> bool:
        self._begin(at.INITIALIZING if kind == "initialize" else at.FINALIZING)
        for chore in chores:
            if failed := self._calculator.chore(chore):
                self._line.call("chore_failed", kind, failed[0], tuple(failed[1]))
                return False
            self._initialized += 1
        return True

    def _speak_while_busy(self) -> None:
        """Send results that a slow task would hold up, and ask ahead on a slow link."""
        while self._busy.wait():
            last = self._exchanged_at
            pause = _FLUSH_SECONDS / 4 if self._appetite.link_is_slow else last + _FLUSH_SECONDS - time.monotonic()
            time.sleep(pause if pause > 0 else _FLUSH_SECONDS)
            if last != self._exchanged_at:
                continue
            if self._cells[at.PHASE] != at.WORKING:
                self._busy.clear()
                if self._cells[at.PHASE] == at.WORKING:  # it began just now, and saw the event still set
                    self._busy.set()
                continue
            has_reason = self._calculator.has_outcomes or self._appetite.when_busy(self._unstarted())
            if has_reason and self._exchanging.acquire(blocking=False):
                self._exchange(idle=False)
                self._exchanging.release()

    def _exchange(self, *, idle: bool) -> tuple[str, Any]:
        cells, appetite = self._cells, self._appetite
        outcomes, blobs, floor = self._calculator.collect()
        started = time.monotonic()
        appetite.ran(sum([outcome[1] for outcome in outcomes]))
        want = appetite.when_idle() if idle else appetite.when_busy(self._unstarted())
        try:
            kind, contents, parked = self._line.attempt(partial(self._send, outcomes, blobs, floor, want, idle))
        except Error as error:
            print(f"pyqs: a worker cannot go on: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        now = self._exchanged_at = time.monotonic()
        if not (blobs or appetite.is_working):  # only then is the time the link's alone
            appetite.waited(now - started - parked)
        cells[at.REPORTED] = floor
        if idle:
            self._keys.clear()
        if kind == "tasks" and contents[0]:
            self._accept(*contents)
        return kind, contents

    def _send(
        self, outcomes: list[Outcome], blobs: list[Blob], floor: int, want: int, idle: bool, channel: Channel
    ) -> Any:
        if blobs and (refused := freight.upload(channel.call, blobs)):
            outcomes = [_unless_refused(outcome, refused) for outcome in outcomes]
        if not self._server_changed:
            return channel.call("exchange", outcomes, floor, self._cells[at.RECEIVED], want, idle)
        # Task ids mean nothing to a restarted server, but one that resumes the same journal knows the keys.
        results = [(o[0], self._keys[o[0]], o[2], o[3]) for o in outcomes if o[0] in self._keys and not o[4]]
        if results and self._journal_is_the_same:
            channel.call("hand_over", self._cells[at.RUN], results)
        return "retire", None, 0

    def _accept(self, tasks: list[Assignment], setting: Setting) -> None:
        cells = self._cells
        position = cells[at.RECEIVED]
        received = position + sum([task[1] for task in tasks])
        self._keys.update({task[0]: task[8] for task in tasks if task[8]})
        unstarted = received - max(cells[at.CURSOR] + 1, cells[at.SKIP])
        cells[at.START_BY_MS] = now_ms() + int(1000 * self._appetite.seconds_to_start(unstarted))
        cells[at.RECEIVED] = received
        self._in_hand.append((position, tasks, setting))

    def _unstarted(self) -> int:
        cells = self._cells
        return cells[at.RECEIVED] - max(cells[at.CURSOR] + 1, cells[at.SKIP])

    def _attach(self, channel: Channel) -> None:
        welcome = channel.call("attach", self._settings.id, self._number, self._initialized)
        first = self._scope.welcome = self._scope.welcome or welcome
        self._cells[at.RUN] = first["run"]
        self._server_changed = welcome["run"] != first["run"]
        self._journal_is_the_same = welcome.get("journal") == first.get("journal")
