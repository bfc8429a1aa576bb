"""Pickling exceptions so that they keep their class, message and attributes.

Pickle rebuilds one as `cls(*args)`, which fails, or formats the message twice, whenever `__init__`
takes other arguments than it passes on. Here only the built-in base is initialised again.
"""

import copyreg
from types import MemberDescriptorType
from typing import Any


def reduce(error: BaseException) -> Any:
    kind = type(error)
    base = _builtin_base(kind)
    if kind.__reduce__ is not base.__reduce__ or kind.__reduce_ex__ is not base.__reduce_ex__:
        return NotImplemented  # its author has seen to it
    if kind in copyreg.dispatch_table:
        return NotImplemented
    reduced: Any = base.__reduce__(error)
    _, args, *rest = reduced
    if isinstance(error, BaseExceptionGroup):  # a subclass's `__new__` may take other arguments
        args = error.message, list(error.exceptions)
    state = dict(rest[0] or {}) if rest else {}
    if isinstance(error, AttributeError):
        state.pop("obj", None)  # the object that lacked the attribute may be anything, of any size
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        for name, slot in vars(ancestor).items():
            if isinstance(slot, MemberDescriptorType) and hasattr(error, name):
                state[name] = getattr(error, name)
    return _make, (kind, args), state, None, None, _fill


def _builtin_base(kind: type[BaseException]) -> Any:
    bases = [base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)]
    # With several, the one that has fields of its own, such as OSError, is the one that made the object.
    return max(bases, key=lambda base: base.__basicsize__)


def _make(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _fill(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)  # also for a frozen dataclass
