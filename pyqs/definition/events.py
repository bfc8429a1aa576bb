"""The hooks that a definition adds for events."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pyqs.errors import UsageError

_PARAMETERS = {
    "empty_queue": ("server",),
    "task_assigned": ("server",),
    "finish": ("server",),
    "process_data": ("server", "data"),
}


@dataclass
class _Hook:
    function: Callable[..., object]
    calls_left: int | None


class EventHooks:
    def __init__(self) -> None:
        self._hooks: dict[str, dict[str, _Hook]] = {event: {} for event in _PARAMETERS}
        self._numbers = itertools.count(1)

    def add(self, event: str, function: Callable[..., object], name: str | None, repeat: int | None) -> str:
        hooks = self._of(event)
        try:
            inspect.signature(function).bind(*_PARAMETERS[event])
        except TypeError:
            raise UsageError(f"a {event!r} hook must be a function of ({', '.join(_PARAMETERS[event])})") from None
        except ValueError:
            pass  # a built-in with no signature to check
        if repeat is not None and repeat < 1:
            raise UsageError(f"repeat must be at least 1, not {repeat}")
        name = name or f"{event}-{next(self._numbers)}"
        hooks[name] = _Hook(function, repeat)
        return name

    def delete(self, event: str, name: str | None) -> None:
        hooks = self._of(event)
        for doomed in list(hooks) if name is None else [name]:
            hooks.pop(doomed, None)

    def has(self, event: str) -> bool:
        return bool(self._hooks[event])

    def due(self, event: str, condition: Callable[[], bool] = lambda: True) -> Iterator[Callable[..., object]]:
        """The event's hooks in order, for as long as the earlier ones leave its condition true."""
        hooks = self._hooks[event]
        for name, hook in list(hooks.items()):
            if hooks.get(name) is hook and condition():
                if hook.calls_left is not None:
                    hook.calls_left -= 1
                    if not hook.calls_left:
                        del hooks[name]
                yield hook.function

    def _of(self, event: str) -> dict[str, _Hook]:
        if event not in self._hooks:
            raise UsageError(f"{event!r} is not an event; they are {', '.join(_PARAMETERS)}")
        return self._hooks[event]
