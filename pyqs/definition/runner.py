"""The main thread of `pyqs-server`: it runs hooks and generators, one at a time, while the hub serves nodes."""

import argparse
import contextlib
import logging
import signal
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from pyqs.client.console import Console, LogLevelWatch
from pyqs.definition.failed import FailedTasks
from pyqs.definition.loading import Main, run_users_code, see_through
from pyqs.definition.queue import Demand
from pyqs.definition.server import Server
from pyqs.errors import Error, Refused
from pyqs.packing import failures, parcel
from pyqs.server.hub import Hub
from pyqs.wire.blobs import Blob
from pyqs.wire.endpoint import Call
from pyqs.wire.messages import Delivery, Failure
from pyqs.wire.session import Notice

log = logging.getLogger("pyqs")

_SLOW_HOOK_SECONDS = 0.005
_HOPE_SECONDS = 3.0  # for another node to join, after one has failed its initialization


class _EndedByUsersCode(Exception):
    """A hook or a generator has raised or called `sys.exit`, and that has been reported."""


class Runner:
    def __init__(self, hub: Hub, *, serve: bool = False) -> None:
        self.hub, self.serve = hub, serve
        self.link = hub.link()
        self.server = Server(self.link, hub.address.uri)
        self.closing = contextlib.ExitStack()  # unwound when the run is over, before the hub closes
        self.on_started: list[Callable[[], object]] = []  # once the definition's `main` has returned
        self.on_ending: list[Callable[[bool], object]] = []  # before nodes are dismissed, in good order or not
        self.before_waiting: Callable[[], object] | None = None  # called whenever this thread has nothing to do
        self.hook_seconds = 0.0
        self.finished = False  # all the work has been done, or the definition has said that it is enough
        self.status = 0
        self._queue = self.server.queue
        self._console = Console()
        self._inbox: SimpleQueue[tuple[Notice, tuple[Blob, ...]]] = SimpleQueue()
        self._failed = FailedTasks()
        self._fired_at = {"empty_queue": -1, "task_assigned": -1, "finish": -1}
        self._stopping = self._was_terminated = False
        self.link.on_notice = lambda notice, blobs: self._inbox.put((notice, blobs))
        self.link.routes["demand"] = self._on_demand
        self.link.tell("own", True, None)
        self.link.tell("watch")
        hub.dispatcher.on_hold = True  # until `main` has set its initialization tasks
        hub.methods.offer(self.hold, self.exit_server, self.send_data)

    def run(self, main: Main | None, args: argparse.Namespace) -> int:
        """Returns the exit status. The hub must have been started; it is closed by the end."""
        in_order = False
        try:
            with self.closing:
                try:
                    self._work(main, args)
                    in_order = True
                finally:
                    for action in self.on_ending:
                        action(in_order)
                    self.hub.dismiss_nodes(in_order=in_order)
                self._take_last_notices()
        finally:
            self.hub.close()
        return self._exit_status()

    def post(self, action: Callable[[], object]) -> None:
        """Have the main thread call `action`, between hooks. Any thread, or a signal handler, may ask."""
        self._inbox.put((("call", action), ()))

    def stop(self, error: Error | None = None) -> None:
        """End the run in good order, from any thread. Tasks that finish meanwhile still get their hooks."""
        if error:
            log.error("%s", error)
            self.status = 1
        self._stopping = True
        self.post(lambda: None)

    def terminate(self) -> None:
        """For SIGTERM. Whoever waits for this process must not take half a run for a whole one."""
        self._was_terminated = True
        self.stop()

    def conclude(self, number: int, result: Any, error: BaseException | None, failure: Failure | None = None) -> None:
        """Run the hook of a task that has ended."""
        follow_up = self._queue.follow_ups.pop(number)
        if follow_up.generator:
            follow_up.generator.unfinished -= 1
        if error is None:
            if follow_up.hook:
                self._call(follow_up.hook, result)
            return
        failure = failure or Failure("raised", type(error).__name__, str(error), "", "the server", f"task {number}")
        self._failed.add(number, follow_up, failure)
        if follow_up.on_error:
            self._call(follow_up.on_error, error)

    # Offered to other processes, and so called on the hub's thread

    def hold(self, call: Call | None, on_hold: bool = True) -> None:
        self.hub.dispatcher.on_hold = on_hold
        self.hub.dispatcher.reconsider()

    def exit_server(self, call: Call) -> None:
        self.stop()

    def send_data(self, call: Call, data: str | bytes) -> None:
        if not self.server.hooks.has("process_data"):
            raise Refused('the definition has no "process_data" hook to take it')
        self._inbox.put((("data", data), ()))

    def _on_demand(self, notice: Notice, blobs: object) -> None:
        self._queue.demand = Demand(*notice[1:])  # at once: the inbox may be full of outcomes
        if self._inbox.empty() and (self._queue.generators or not self._queue.demand.waiting):
            self._inbox.put((notice, ()))

    # The main thread

    def _work(self, main: Main | None, args: argparse.Namespace) -> None:
        server = self.server
        if main:
            run_users_code("the definition failed", main, server, args)
        log_level = LogLevelWatch(self.link)
        for action in self.on_started:
            action()
        self.link.tell("hold", server.is_exiting)
        try:
            while not (server.is_exiting or self._stopping):
                log_level.check()
                busy = self._draw() or self._fire_events()
                if self.finished and not self.serve:
                    return
                if not busy and self.before_waiting and self._inbox.empty():
                    self.before_waiting()
                if not (busy and self._inbox.empty()):
                    self._heed(self._inbox.get())
            self.finished = server.is_exiting
        except _EndedByUsersCode:
            server.exit()

    def _take_last_notices(self) -> None:
        self.link.catch_up()  # with all that the nodes said before they left
        with contextlib.suppress(_EndedByUsersCode):
            while not self._inbox.empty():
                self._heed(self._inbox.get())

    def _heed(self, message: tuple[Notice, tuple[Blob, ...]]) -> None:
        match message[0]:
            case "outcomes", deliveries:
                self._run_hooks(deliveries)
            case "output", host, records:
                self._console.show(host, records)
            case "call", action if not self.server.is_exiting:
                action()
            case "data", data if not self.server.is_exiting:
                for hook in self.server.hooks.due("process_data"):
                    self._call(hook, data)
            case "reopened", number if number in self._failed:
                self._queue.follow_ups[number] = self._failed.reopen(number)
                self._fired_at["finish"] = -1
            case "chore_failed", _, _, failure:
                log.error("%s", failures.describe(Failure(*failure)))
                self.status = 1
                self.hub.loop.post(self.hub.loop.call_later, _HOPE_SECONDS, self._stop_if_deserted)

    def _stop_if_deserted(self) -> None:
        if not self.hub.dispatcher.nodes and not self.serve:
            self.stop(Error("no node is left that could be initialized"))

    def _run_hooks(self, deliveries: list[Delivery]) -> None:
        server, clock = self.server, time.monotonic
        started = drawn = clock()
        for number, _, _, data, described in deliveries:
            if server.is_exiting:
                break
            if number not in self._queue.follow_ups:
                continue  # a failed task, purged
            result = error = failure = None
            if described:
                failure = Failure(*described)
                error = failures.unpack(data, failure)
            else:
                try:
                    result = parcel.load(data)
                except failures.LOAD_ERRORS as problem:
                    error = failures.unloadable_result(problem)
            self.conclude(number, result, error, failure)
            if clock() - drawn > _SLOW_HOOK_SECONDS and not (self._stopping or server.is_exiting):
                self._draw()  # so that slow hooks do not starve the nodes
                drawn = clock()
        self.hook_seconds += clock() - started

    def _draw(self) -> bool:
        try:
            return bool(self._queue.generators) and self._queue.draw()
        except (Exception, SystemExit) as error:
            raise self._users_error("a task generator", error) from None

    def _fire_events(self) -> bool:
        """An event fires once its condition holds, and not again until more tasks have been added."""
        queue = self._queue
        conditions: dict[str, Callable[[], bool]] = {
            "empty_queue": lambda: queue.none_waits,
            "task_assigned": lambda: queue.none_waits and not queue.generators,
            "finish": lambda: not queue.follow_ups and not queue.generators,
        }
        for event, holds in conditions.items():
            if self._fired_at[event] != queue.added and holds():
                added = queue.added
                for hook in self.server.hooks.due(event, lambda: holds() and not self.server.is_exiting):  # noqa: B023
                    self._call(hook)
                self._fired_at[event] = added
                return True
        self.finished = conditions["finish"]()
        return False

    def _call(self, hook: Callable[..., object], *args: Any) -> None:
        try:
            if (returned := hook(self.server, *args)) is not None:
                see_through(returned)
        except (Exception, SystemExit) as error:
            raise self._users_error(f"the hook {getattr(hook, '__name__', hook)}", error) from None

    def _users_error(self, where: str, error: BaseException) -> _EndedByUsersCode:
        if not isinstance(error, SystemExit):
            log.error("%s failed on the server, which ends the run:\n%s", where, failures.user_traceback(error))
            self.status = 1
        elif error.code:
            log.error("%s called sys.exit(%r), which ends the run", where, error.code)
            self.status = error.code if isinstance(error.code, int) else 1
        else:
            self.finished = True  # as with `server.exit()`
        self.server.exit()
        return _EndedByUsersCode()

    def _exit_status(self) -> int:
        """Says why, where that has not been said yet."""
        if summary := self._failed.summary(self._queue.added):
            log.error("%s", summary)
        if self._was_terminated and not (self.finished or self.serve):
            log.error("stopped before the run had finished")
            return 128 + signal.SIGTERM
        return 1 if summary else self.status
