"""What users build: the description of one piece of work."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, Final

from pyqs.errors import UsageError, kind_of

Hook = Callable[[Any, Any], object]

Terms = tuple[float, str | None, int, int, int, float | None]
"""(priority, group, cpus, gpus, retries, timeout): how a task is to be run. Many tasks share one."""

DEFAULT_TERMS: Final[Terms] = (0, None, 1, 0, 0, None)


def make_terms(
    priority: float = 0,
    group: str | None = None,
    cpus: int = 1,
    gpus: int = 0,
    retries: int = 0,
    timeout: float | None = None,
) -> Terms:
    if (priority, group, cpus, gpus, retries, timeout) == DEFAULT_TERMS:
        return DEFAULT_TERMS
    if not _is_number(priority, -math.inf):
        raise UsageError(f"priority must be a number, not {priority!r}")
    if group is not None and not (isinstance(group, str) and group):
        raise UsageError(f"group must be a name, not {group!r}")
    for name, count, least in ("cpus", cpus, 1), ("gpus", gpus, 0), ("retries", retries, 0):
        if not _is_number(count, least) or count % 1:
            raise UsageError(f"{name} must be a whole number, at least {least}, not {count!r}")
    if timeout is not None and not (_is_number(timeout, 0) and timeout):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return (
        float(priority),
        group and str(group),
        int(cpus),
        int(gpus),
        int(retries),
        timeout and float(timeout),
    )


def _is_number(value: Any, least: float) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and float(value) >= least


class _Wait:
    def __repr__(self) -> str:
        return "pyqs.WAIT"


WAIT: Final = _Wait()
"""Yielded by a task generator to pause until all that it has yielded is finished and its hooks have run."""


class Task:
    """A call to make on a node. The state of `target` and the arguments is captured when it is queued."""

    __slots__ = ("args", "hook", "key", "kwargs", "method", "note", "on_error", "target", "terms")

    def __init__(
        self,
        target: Any,
        method: str | None = None,
        *,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        hook: Hook | None = None,
        on_error: Hook | None = None,
        note: str | None = None,
        group: str | None = None,
        priority: float = 0,
        retries: int = 0,
        timeout: float | None = None,
        cpus: int = 1,
        gpus: int = 0,
        key: object = None,
    ) -> None:
        if method is None and not callable(target):
            raise UsageError(f"{kind_of(target)} cannot be called; name one of its methods")
        if method is not None and not (isinstance(method, str) and callable(getattr(target, method, None))):
            raise UsageError(f"{kind_of(target)} has no method {method!r}; arguments go in args=[...]")
        if type(args) is not tuple:
            if isinstance(args, Mapping):
                raise UsageError("args is for positional arguments: write kwargs={...}, or args=[{...}] for one dict")
            if isinstance(args, str | bytes | Set) or not isinstance(args, Iterable):
                raise UsageError(f"args must be a list or a tuple of arguments: write args=[{reprlib.repr(args)}]")
            args = tuple(args)
        if on_error is not None or not callable(hook):
            _check_hooks(hook, on_error)
        self.target, self.method = target, method
        self.args: tuple[Any, ...] = args
        self.kwargs = dict(kwargs) if kwargs else None
        self.hook, self.on_error = hook, on_error
        self.note = None if note is None else str(note)
        self.key = key
        self.terms = make_terms(priority, group, cpus, gpus, retries, timeout)

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.target, self.method) if self.method else self.target
        return function


class NamedTask:
    """A job for an outside Gearman worker. Its result is the bytes that the worker sends back."""

    def __init__(
        self,
        name: str,
        data: bytes,
        hook: Hook | None = None,
        on_error: Hook | None = None,
        priority: float = 0,
    ) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"a NamedTask's data must be bytes, not {type(data).__name__}; encode it first")
        _check_hooks(hook, on_error)
        make_terms(priority)  # which checks it
        self.name, self.data, self.priority = name, bytes(data), priority
        self.hook, self.on_error = hook, on_error


def _check_hooks(hook: object, on_error: object) -> None:
    if not (hook is None or callable(hook)) or not (on_error is None or callable(on_error)):
        raise UsageError("hook and on_error must be functions that take (server, result) and (server, error)")
