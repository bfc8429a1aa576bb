"""The one node of a test run. It fits every task, and calculates in the main thread, between hooks."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any

from pyqs.definition.runner import Runner
from pyqs.errors import Unreachable, UsageError
from pyqs.server.records import NodeRecord, Owner
from pyqs.space.queue import DELAYED
from pyqs.task import NamedTask
from pyqs.testing.report import Report
from pyqs.testing.worker import LocalWorker
from pyqs.wire import blobs
from pyqs.wire.messages import OWNER_SHIFT, Assignment, Failure, Refs, Submission, task_label

log = logging.getLogger("pyqs")

_NODE_ID = "test"
_INTERRUPTIONS = ("KeyboardInterrupt", "BdbQuit")  # Ctrl-C, and `quit` in the debugger


class LocalNode:
    def __init__(self, runner: Runner, limit: float) -> None:
        """The run ends once `limit` of the definition's tasks have ended and had their hooks."""
        self._runner, self._hub, self._limit = runner, runner.hub, limit
        self.report = Report()
        self._scratch = runner.closing.enter_context(tempfile.TemporaryDirectory(prefix="pyqs-test-"))
        self._link = self._hub.link()
        self._link.ask("join", {"id": _NODE_ID, "host": socket.gethostname(), "cpus": 1, "pid": os.getpid()})
        self._record: NodeRecord = self._link.session.user
        self._helpers: list[LocalWorker] = []  # for nested tasks
        self._threads: deque[threading.Thread] = deque()
        self._is_asking = self._is_leaving = self._is_broken = False
        runner.serve = False
        runner.server.queue.send_named = _refuse_named
        runner.before_waiting = self._ask
        runner.on_ending.append(self._leave)
        self._worker = self._hub.loop.call(self._start)

    # The main thread

    def _ask(self) -> None:
        if self.report.done + self.report.failed >= self._limit:
            self.report.was_cut_short = True
            self._runner.stop()
        elif not self._is_asking:
            self._is_asking = True
            answer = self._worker.ask(parking=True)
            answer.add_done_callback(lambda _: self._runner.post(partial(self._work, answer)))

    def _work(self, answer: Future[Any]) -> None:
        kind, contents, _ = answer.result()
        self._is_asking = False
        if self._is_leaving:
            return
        if kind != "tasks":
            self._do_chores(kind, contents)
            return
        for task in contents[0]:
            self._run(task)

    def _run(self, task: Assignment) -> None:
        task_id, _, _, data, refs, timeout, _, note, _ = task
        size = _size(data, refs[1:])
        with self._worker.at_work():
            started = time.perf_counter()
            outcomes = self._worker.calculate(task)
            seconds = time.perf_counter() - started
            _, _, result, result_refs, described = outcomes[0]
            failure = Failure(*described) if described else None
            _pass_on_interruption(failure)
            result_size = _size(result, result_refs)
            self._worker.hand_in(outcomes)
            while self._threads:
                self._threads.pop().join()
        # This is answered in a later turn than the outcome's, so its hook comes before the next task.
        is_to_be_retried = self._hub.loop.call(self._hasten_retry, task_id)
        if task_id >> OWNER_SHIFT or is_to_be_retried:
            return
        self.report.count(bool(failure), seconds, size, result_size)
        if timeout and seconds > timeout:
            label = task_label(task_id, note)
            log.warning("%s took %.3g s; a real run would end it at its timeout, %g s", label, seconds, timeout)

    def _do_chores(self, kind: str, chores: list[Any]) -> None:
        with self._worker.at_work():
            failure = self._worker.do_chores(kind, chores)
        _pass_on_interruption(failure)
        if failure:
            self._is_broken = True
            self._runner.stop()

    def _leave(self, in_order: bool) -> None:
        """Finalize here and now, in the thread that initialized: the main thread is about to wait for nodes."""
        self._is_leaving = True
        self._hub.loop.call(self._hub.nodes.dismiss_all, None)
        try:
            kind = ""
            while in_order and not self._is_broken and kind != "finalize":
                kind, chores, _ = self._worker.ask(parking=True).result()
                self._do_chores(kind, chores)
        finally:
            self._link.close()

    # The loop's thread

    def _start(self) -> LocalWorker:
        self._hub.owners.on_submitted.append(self._widen)
        self._hub.loop.after_turn.append(self._serve_nested_tasks)
        return self._new_worker(initialized=0)

    def _new_worker(self, *, initialized: int) -> LocalWorker:
        number = len(self._record.workers) + 1
        return LocalWorker(self._hub, self._record, number, self._scratch, initialized=initialized)

    def _widen(self, owner: Owner, submissions: list[Submission]) -> None:
        node = self._record
        for _, group, cpus, gpus, _, _ in {submission[5] for submission in submissions}:
            if group and group not in node.groups:
                node.groups.append(group)
            if cpus > node.cpus:
                self._hub.dispatcher.scheduler.cpus = node.cpus = cpus
            node.gpus += map(str, range(len(node.gpus), len(node.used_gpus) + gpus))

    def _hasten_retry(self, task_id: int) -> bool:
        ledger = self._hub.dispatcher.ledger
        entry = ledger.unfinished(task_id)
        if entry and entry.state is DELAYED:
            ledger.release(entry)
        return entry is not None

    def _serve_nested_tasks(self) -> None:
        """While every task that has begun waits for its own, start one of those in a thread."""
        busy = [worker for worker in self._record.workers.values() if worker.claim]
        if not busy or not all(worker.lent for worker in busy):
            return
        if not any(needs.owner.parent and lane.ready for needs, lane in self._hub.dispatcher.ledger.lanes.items()):
            return
        helper = next((each for each in self._helpers if not each.record.claim), None)
        if not helper:
            helper = self._new_worker(initialized=sys.maxsize)  # this process has had its initialization
            self._helpers.append(helper)
        answer = helper.ask(parking=False)
        self._hub.workers.answer()  # now: by the next turn, the most urgent task might not be a nested one
        for task in answer.result()[1][0]:
            thread = threading.Thread(target=_run_nested, args=[helper, task], name="pyqs-nested-task", daemon=True)
            thread.start()
            self._threads.append(thread)


def _run_nested(helper: LocalWorker, task: Assignment) -> None:
    with contextlib.suppress(Unreachable):  # the run was interrupted
        helper.hand_in(helper.calculate(task))


def _size(data: bytes, refs: Refs) -> int:
    return len(data) + blobs.size_of(map(blobs.find, refs))


def _pass_on_interruption(failure: Failure | None) -> None:
    """The calculator makes a failure of whatever a task raises, but these mean the whole run."""
    if failure and failure.type_name in _INTERRUPTIONS:
        raise KeyboardInterrupt


def _refuse_named(number: int, task: NamedTask) -> None:
    raise UsageError(f"a test run has no Gearman workers to run the NamedTask {task.name!r}; it needs a real run")
