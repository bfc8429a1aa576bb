"""The forms that a call has inside its parcel.

- A single task is `(function, args, kwargs or None)`.
- A run is a `Run`.
- A task that waited for futures is a call of `with_inputs`, wrapped around the parcel made at submission.
"""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyqs.packing import parcel
from pyqs.packing.pickler import ATOMS
from pyqs.packing.worlds import Worlds
from pyqs.wire.blobs import LARGE


class Run(NamedTuple):
    map_id: bytes  # a worker unpickles the function once for each
    function: bytes  # a parcel
    context: str  # the function's
    items: list[Any]  # each is plain, or [parcel, context], so that no two tasks share anything mutable
    spread: bool  # each item is a tuple of arguments
    has_parcels: bool


SMALL_ATOMS = frozenset({type(None), bool, int, float, complex})


def is_plain(value: Any) -> bool:
    """Whether a value is small and cannot change, so that it can travel in a list with others."""
    return plain_size(value) < LARGE


def plain_size(value: Any) -> int:
    """About how many bytes a plain value takes; `LARGE` for any other."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if kind is tuple and len(value) < 32 and ATOMS.issuperset(map(type, value)):
        return sum([8 if type(item) in SMALL_ATOMS else len(item) for item in value])
    return 8 if kind in SMALL_ATOMS else LARGE


def pack_run(run: Run) -> bytes:
    return marshal.dumps(tuple(run))


def unpack_run(data: bytes) -> Run:
    return Run(*marshal.loads(data))


def pack_run_results(values: list[Any]) -> bytes:
    """Each value is plain, or a parcel inside a list of one."""
    return marshal.dumps(values)


def unpack_run_results(data: bytes) -> list[Any]:
    values: list[Any] = marshal.loads(data)
    return values


_inputs: Sequence[Any] = ()


def result_of_input(index: int) -> Any:
    """What a future among the arguments is unpickled as."""
    return _inputs[index]


def with_inputs(data: bytes, context: str, inputs: Sequence[Any]) -> Any:
    global _inputs
    worlds = Worlds.of_this_process
    worlds.enter(context)
    _inputs = inputs
    try:
        function, args, kwargs = parcel.load(data, worlds.fetch)
    finally:
        _inputs = ()
    return function(*args, **(kwargs or {}))
