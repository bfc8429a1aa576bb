"""A worker's side of a profile run: it profiles each call, and now and then sends the server what it has."""

import contextlib
import cProfile
import itertools
import time
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from pyqs.client.scope import Scope, find_scope, get_scope
from pyqs.errors import Refused
from pyqs.wire.messages import number_of

Span = tuple[int, str | None, float, float]
"""One try of a task: (its number, its note, start, end), on the worker's monotonic clock."""

_SEND_SECONDS = 2.0  # a worker that is killed takes no more than this with it, beside its last task
_PROFILERS_OWN = "<method 'disable' of '_lsprof.Profiler' objects>"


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
        started = time.monotonic()
        value, profile = None, _recorder.profile
        profile.enable()
        try:
            value = self._function(*args, **kwargs)
        finally:
            profile.disable()
            if type(value) is not CoroutineType:
                _recorder.note(scope, started)
        return _awaited(value, scope, started) if type(value) is CoroutineType else value


async def _awaited(coroutine: Coroutine[Any, Any, Any], scope: Scope, started: float) -> Any:
    profile = _recorder.profile
    profile.enable()
    try:
        return await coroutine
    finally:
        profile.disable()
        _recorder.note(scope, started)


def send_the_rest() -> None:
    """A finalization task."""
    _recorder.send(get_scope("profiling"))


class _Recorder:
    def __init__(self) -> None:
        self._serials = itertools.count(1)  # a call that is repeated after a broken link must count once
        self._start_afresh()

    def note(self, scope: Scope, started: float) -> None:
        now = time.monotonic()
        self._spans.append((number_of(scope.task_id()), scope.task[7] if scope.task else None, started, now))
        if now - self._spans[0][2] > _SEND_SECONDS:
            self.send(scope)

    def send(self, scope: Scope) -> None:
        profile, spans = self.profile, self._spans
        self._start_afresh()
        profile.create_stats()
        stats = {place: row for place, row in profile.stats.items() if place[2] != _PROFILERS_OWN}
        with contextlib.suppress(Refused):  # by a server that was restarted without --profile
            scope.line.call("add_profile", scope.worker, next(self._serials), stats, spans, time.monotonic())

    def _start_afresh(self) -> None:
        self.profile = cProfile.Profile()
        self._spans: list[Span] = []


_recorder = _Recorder()
