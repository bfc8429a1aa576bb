"""The forms that a call has inside its parcel.

- A single task is `(function, args, kwargs or None)`.
- A run is a `Run`.
- A task that waited for futures is a call of `with_inputs`, wrapped around the parcel made at submission.
"""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyqs.packing import parcel
from pyqs.packing.worlds import Worlds


class Run(NamedTuple):
    map_id: bytes  # a worker unpickles the function once for each
    function: bytes  # a parcel
    context: str  # the function's, which may need other globals than the items do
    items: Sequence[Any]
    spread: bool  # each item is a tuple of arguments
    packed: bool  # each item is a parcel of its own, so that no two tasks share anything mutable


def pack_run_results(values: list[Any]) -> bytes:
    """Each value is an atom, or a parcel inside a list of one."""
    return marshal.dumps(values)


def unpack_run_results(data: bytes) -> list[Any]:
    values: list[Any] = marshal.loads(data)
    return values


worlds: Worlds
"""Those of the process that runs tasks, which sets this."""

_inputs: Sequence[Any] = ()


def result_of_input(index: int) -> Any:
    """What a future among the arguments is unpickled as."""
    return _inputs[index]


def with_inputs(data: bytes, context: str, inputs: Sequence[Any]) -> Any:
    global _inputs
    worlds.enter(context)
    _inputs = inputs
    try:
        function, args, kwargs = parcel.load(data, worlds.fetch)
    finally:
        _inputs = ()
    return function(*args, **(kwargs or {}))
