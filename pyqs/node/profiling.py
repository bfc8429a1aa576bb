"""A worker's side of a profile run: it profiles each call, and now and then sends the server what it has."""

import contextlib
import cProfile
import itertools
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from types import CoroutineType
from typing import Any

from pyqs.client.scope import Scope, find_scope, get_scope
from pyqs.errors import Refused
from pyqs.wire.messages import number_of

Span = tuple[int, str | None, float, float]
"""One try of a task: (its number, its note, start, end), on the worker's monotonic clock."""

_SEND_SECONDS = 2.0  # a worker that is killed takes no more than this with it, beside its last task
_PROFILERS_OWN = "<method 'disable' of '_lsprof.Profiler' objects>"
_EVENTS = ("PY_START", "PY_RESUME", "PY_THROW", "PY_RETURN", "PY_YIELD", "PY_UNWIND", "CALL", "C_RETURN", "C_RAISE")


class Profiled:
    """Stands for a task's function. The arguments stay its own, so that errors about them name the right one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)

    def __reduce__(self) -> Any:
        return Profiled, (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = find_scope()
        if not (scope and scope.welcome.get("profile")):  # as when `pyqs-manage rerun` finds it in a journal
            return self._function(*args, **kwargs)
        value, profiler, started = None, _recorder.profiler, time.monotonic()
        profiler.start()
        try:
            value = self._function(*args, **kwargs)
        finally:
            profiler.stop()
            if type(value) is not CoroutineType:
                _recorder.note(scope, started)
        return _awaited(value, scope, started) if type(value) is CoroutineType else value


async def _awaited(coroutine: Coroutine[Any, Any, Any], scope: Scope, started: float) -> Any:
    profiler = _recorder.profiler
    profiler.start()
    try:
        return await coroutine
    finally:
        profiler.stop()
        _recorder.note(scope, started)


def send_the_rest() -> None:
    """A finalization task."""
    _recorder.send(get_scope("profiling"))


class _ThreadProfiler:
    """cProfile, for the thread that makes it.

    Since Python 3.12, cProfile hears every thread and takes them for one. The worker's connection thread
    would then be charged with the task's time, and the task's own functions would be cut short.
    """

    start: Callable[[], object]
    stop: Callable[[], object]

    def __init__(self) -> None:
        profile = self._profile = cProfile.Profile()
        self.start, self.stop = profile.enable, profile.disable
        if sys.version_info >= (3, 12):
            monitoring, tool = sys.monitoring, sys.monitoring.PROFILER_ID
            profile.enable()
            self.start = partial(monitoring.set_events, tool, monitoring.get_events(tool))
            self.stop = partial(monitoring.set_events, tool, 0)
            self.stop()
            profile.clear()
            for event in (getattr(monitoring.events, name) for name in _EVENTS):
                if callback := monitoring.register_callback(tool, event, None):
                    monitoring.register_callback(tool, event, _in_this_thread_only(callback))

    def close(self) -> dict[Any, Any]:
        """What it has gathered, as `pstats` keeps it."""
        self._profile.create_stats()
        return {place: row for place, row in self._profile.stats.items() if place[2] != _PROFILERS_OWN}


def _in_this_thread_only(callback: Callable[..., object]) -> Callable[..., None]:
    current, own = threading.get_ident, threading.get_ident()

    def relay(*args: Any) -> None:
        if current() == own:
            callback(*args)

    return relay


class _Recorder:
    def __init__(self) -> None:
        self._serials = itertools.count(1)  # a call that is repeated after a broken link must count once
        self._spans: list[Span] = []

    @cached_property
    def profiler(self) -> _ThreadProfiler:
        return _ThreadProfiler()

    def note(self, scope: Scope, started: float) -> None:
        now = time.monotonic()
        self._spans.append((number_of(scope.task_id()), scope.task[7] if scope.task else None, started, now))
        if now - self._spans[0][2] > _SEND_SECONDS:
            self.send(scope)

    def send(self, scope: Scope) -> None:
        stats, spans, self._spans = self.profiler.close(), self._spans, []
        del self.profiler
        with contextlib.suppress(Refused):  # by a server that was restarted without --profile
            scope.line.call("add_profile", scope.worker, next(self._serials), stats, spans, time.monotonic())


_recorder = _Recorder()
