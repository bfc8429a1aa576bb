"""Packing calls for workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from pyqs.errors import NotPicklable
from pyqs.packing import calls
from pyqs.packing.context import Context
from pyqs.packing.pickler import Name, Pickler
from pyqs.wire.blobs import Cargo

_CONTEXTS_KEPT = 64


class _CallPickler(Pickler):
    def reduce_future(self, future: Future[Any]) -> Any:
        self.inputs.append(future)
        return calls.result_of_input, (len(self.inputs) - 1,)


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
        except NotPicklable:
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
        data = pickler.parcel(value)
        names, blobs, inputs = tuple(pickler.names), pickler.cargo, pickler.inputs
        pickler.names, pickler.cargo, pickler.inputs = [], [], []
        self._idle.append(pickler)
        cargo = self.context_cargo(names)
        return data, Cargo.of([*cargo.blobs, *blobs]) if blobs else cargo, inputs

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
            _CallPickler().parcel(value)
        except Exception as cause:
            owner = getattr(value, "__self__", value) if value is function else value
            kind = f"{type(owner).__module__}.{type(owner).__qualname__}".removeprefix("builtins.")
            raise NotPicklable(
                f"cannot send a call of {name}: {what}, of type {kind}, cannot be pickled ({cause}); "
                "pass what it takes to make it, and make it inside the task"
            ) from None
    raise error
