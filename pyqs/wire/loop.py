"""One thread that owns a set of sockets and all the state behind them, so that none needs a lock.

This is not asyncio because importing that alone would add a third to the start-up time, and
because a server lives inside the user's process, whose own event loop it must not disturb.
"""

import contextlib
import heapq
import itertools
import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pyqs.errors import Unreachable

log = logging.getLogger("pyqs")
READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
T = TypeVar("T")


class Timer:
    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Loop:
    """Only `post`, `call` and `stop` may be used from other threads."""

    def __init__(self) -> None:
        self.now = time.monotonic()  # read once a turn
        self.after_turn: list[Callable[[], object]] = []  # for work that is best done once for many events
        self.scratch = memoryview(bytearray(256 * 1024))  # all streams read into this, to allocate less
        self._selector = selectors.DefaultSelector()
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_numbers = itertools.count()
        self._sweep_timers_at = 1024
        self._asleep = self._stopped = False
        self._thread: threading.Thread | None = None
        self._ear, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self.watch(self._ear.fileno(), READ, lambda _: self._ear.recv(4096))

    def watch(self, fd: int, events: int, on_ready: Callable[[int], object] | None = None) -> None:
        """Call `on_ready(events)` whenever `fd` is ready. No events means stop watching."""
        if fd in self._selector.get_map():
            self._selector.unregister(fd)
        if events:
            self._selector.register(fd, events, on_ready)

    def call_at(self, when: float, action: Callable[[], object]) -> Timer:
        if len(self._timers) > self._sweep_timers_at:
            self._timers[:] = sorted(timer for timer in self._timers if timer[2].action)
            self._sweep_timers_at = 2 * len(self._timers) + 1024
        timer = Timer(action)
        heapq.heappush(self._timers, (when, next(self._timer_numbers), timer))
        return timer

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self.call_at(time.monotonic() + delay, action)

    def post(self, action: Callable[..., object], *args: Any) -> None:
        """Have the loop's thread call `action(*args)`."""
        self._posted.append((action, args))
        if self._asleep:
            self._asleep = False
            with contextlib.suppress(OSError):  # the bell is ringing already, or the loop has ended
                self._bell.send(b"!")

    def call(self, action: Callable[..., T], *args: Any) -> T:
        """Like `post`, but wait for what `action` returns or raises."""
        if self._thread in (None, threading.current_thread()):
            return action(*args)
        answer: Future[T] = Future()

        def act() -> None:
            try:
                answer.set_result(action(*args))
            except Exception as error:
                answer.set_exception(error)

        self.post(act)
        return self.wait(answer)

    def wait(self, answer: Future[T]) -> T:
        """The result of a future that the loop's thread is to set."""
        while self._thread and self._thread.is_alive() and not answer.done():
            with contextlib.suppress(TimeoutError):
                answer.exception(timeout=1)
        if not answer.done():
            raise Unreachable("the server has been shut down")
        return answer.result()

    def start(self, name: str) -> None:
        self._thread = threading.Thread(target=self.run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the loop once it has done what was posted before, and wait for its thread."""
        self.post(setattr, self, "_stopped", True)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def run(self) -> None:
        while not self._stopped:
            try:
                self._turn()
            except Exception:
                log.exception("internal error; please report it")
        self._selector.close()
        self._ear.close()
        self._bell.close()

    def _turn(self) -> None:
        posted, timers = self._posted, self._timers
        self._asleep = True  # set before looking at `posted`, so that no `post` goes unnoticed
        timeout = 0 if posted else min(timers[0][0] - time.monotonic(), 3600) if timers else None
        ready = self._selector.select(timeout)
        self._asleep = False
        self.now = time.monotonic()
        for key, events in ready:
            key.data(events)
        for _ in range(len(posted)):
            action, args = posted.popleft()
            action(*args)
        while timers and timers[0][0] <= self.now:
            if due := heapq.heappop(timers)[2].action:
                due()
        for action in self.after_turn:
            action()
