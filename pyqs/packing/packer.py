"""Packing calls for workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from pyqs.errors import Error, NotPicklable
from pyqs.packing import calls
from pyqs.packing.context import Context
from pyqs.packing.parcel import TooLong
from pyqs.packing.pickler import ATOMS, Name, Pickler
from pyqs.wire.blobs import Cargo

_CONTEXTS_KEPT = 64
_FEW = 32
_MOST_TRIED = 128


class _CallPickler(Pickler):
    """`parcel` raises `TooLong` where `long_parcel` is called for. One that has failed is thrown away."""

    def __init__(self) -> None:
        super().__init__()
        self._writer.expects_little = True

    def long_parcel(self, call: object) -> bytes:
        """Each long argument is pickled ahead of the rest, so it comes out the same in every call that has it."""
        long_parts = self._long_parts(call, 0, set())
        self.names, self.inputs = [], []
        self._writer.expects_little = False
        for part in long_parts:
            self.dump(part)
            self._writer.run_on()
        data = self.parcel(call)
        self._writer.expects_little = True
        return data

    def reduce_future(self, future: Future[Any]) -> Any:
        self.inputs.append(future)
        return calls.result_of_input, (len(self.inputs) - 1,)

    def _long_parts(self, value: Any, depth: int, seen: set[int]) -> list[object]:
        """Inner ones first. A long `bytes` or `str` needs no help."""
        if type(value) in ATOMS or id(value) in seen or len(seen) > _MOST_TRIED:
            return []
        seen.add(id(value))
        contents = _few_contents(value)
        is_wrapping = contents and depth < 2  # such as the call itself, and its tuple of arguments
        if not is_wrapping and not self._is_long(value):
            return []
        inner = [part for item in contents for part in self._long_parts(item, depth + 1, seen)]
        return inner if is_wrapping else [*inner, value]

    def _is_long(self, value: object) -> bool:
        try:
            self.dump(value)
        except TooLong:
            return True
        finally:
            self.clear_memo()
            self.globals_ref.clear()
            self._writer.reset()
        return False


def _few_contents(value: Any) -> list[Any]:
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (tuple, list, dict) and len(value) <= _FEW:
        return list(value.values() if type(value) is dict else value)
    return []


Packed = tuple[bytes, Cargo, Sequence[Future[Any]]]
"""A parcel, its cargo with the context first, and the futures whose results it needs."""


class Packer:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._idle: list[Pickler] = []
        self._contexts: dict[tuple[Name, ...], Context] = {}

    def pack_call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Packed:
        try:
            return self.pack((function, args, kwargs or None))
        except Error:
            raise
        except Exception as error:
            positional = ((f"argument {index}", value) for index, value in enumerate(args, 1))
            named = ((f"argument {name!r}", value) for name, value in (kwargs or {}).items())
            blame(error, [*positional, *named, ("the function", function)], function)

    def pack(self, value: object) -> Packed:
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = _CallPickler()
        try:
            data = pickler.parcel(value)
        except TooLong:
            data = b""  # handled below, so that a failure is not reported as a consequence of this
        data = data or pickler.long_parcel(value)
        cargo = self.context_cargo(tuple(pickler.names))
        pickler.names.clear()
        inputs: Sequence[Future[Any]] = ()
        if pickler.cargo or pickler.inputs:
            cargo, inputs = Cargo.of([*cargo.blobs, *pickler.cargo]), pickler.inputs
            pickler.cargo, pickler.inputs = [], []
        self._idle.append(pickler)
        return data, cargo, inputs

    def context_cargo(self, names: tuple[Name, ...]) -> Cargo:
        if len(names) > 8:
            names = tuple(dict.fromkeys(names))
        context = self._contexts.get(names)
        if context is None or not context.is_current():
            if len(self._contexts) >= _CONTEXTS_KEPT:
                self._contexts.clear()
            context = self._contexts[names] = Context(names)
        return context.cargo


def blame(error: Exception, suspects: Iterable[tuple[str, Any]], function: object) -> NoReturn:
    """Say which part of a call could not be pickled."""
    name = getattr(function, "__qualname__", type(function).__name__)
    for what, value in suspects:
        try:
            _CallPickler().long_parcel(value)
        except Exception as cause:
            owner = getattr(value, "__self__", value) if value is function else value
            kind = f"{type(owner).__module__}.{type(owner).__qualname__}".removeprefix("builtins.")
            raise NotPicklable(
                f"cannot send a call of {name}: {what}, of type {kind}, cannot be pickled ({cause}); "
                "pass what it takes to make it, and make it inside the task"
            ) from None
    raise error
