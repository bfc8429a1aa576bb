"""Users' tuples in the space, indexed by every plain field."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pyqs.space.patterns import EQUAL, OPAQUE, TYPE, Fields, Pattern, matches
from pyqs.space.queue import READY, Entry, Queue, State
from pyqs.space.space import Space


class TupleEntry(Entry):
    __slots__ = ("expires", "fields", "payload")

    def __init__(self, queue: Queue[Any], serial: int, fields: Fields, payload: Any, expires: float | None) -> None:
        super().__init__(queue, (0, serial))
        self.fields, self.payload, self.expires = fields, payload, expires


class Bag:
    def __init__(self, space: Space, on_expired: Callable[[TupleEntry], None]) -> None:
        self._space, self._on_expired = space, on_expired
        self._queue: Queue[TupleEntry] = space.queue(("tuples",), self._expired)
        self._serials = itertools.count()
        # Oldest first. Most values occur once, and a lone entry takes a fraction of a dict's memory.
        self._index: dict[Hashable, TupleEntry | OrderedDict[TupleEntry, None]] = {}

    def write(self, fields: Fields, payload: Any, expires: float | None) -> TupleEntry:
        entry = TupleEntry(self._queue, next(self._serials), fields, payload, expires)
        for key in tuple_keys(fields):
            bucket = self._index.setdefault(key, entry)
            if isinstance(bucket, OrderedDict):
                bucket[entry] = None
            elif bucket is not entry:
                self._index[key] = OrderedDict.fromkeys([bucket, entry])
        self.put_back(entry)
        return entry

    def find(self, pattern: Pattern) -> Iterator[TupleEntry]:
        """The ready tuples that match, oldest first. Only the smallest bucket that could hold them is searched."""
        bucket = min(map(self._bucket, pattern_keys(pattern)), key=len)
        return (entry for entry in bucket if entry.state is READY and matches(pattern, entry.fields))

    def lease(self, entry: TupleEntry, holder: object) -> None:
        self._space.lease(entry, holder)

    def put_back(self, entry: TupleEntry) -> None:
        self._space.write(entry, expires=entry.expires)

    def remove(self, entry: TupleEntry) -> None:
        self._space.settle(entry)
        for key in tuple_keys(entry.fields):
            bucket = self._index[key]
            if isinstance(bucket, OrderedDict) and len(bucket) > 1:
                del bucket[entry]
            else:
                del self._index[key]

    def _bucket(self, key: Hashable) -> "OrderedDict[TupleEntry, None] | list[TupleEntry]":
        bucket = self._index.get(key)
        return bucket if isinstance(bucket, OrderedDict) else [bucket] if bucket else []

    def _expired(self, entry: TupleEntry, previous: State) -> None:
        self.remove(entry)
        self._on_expired(entry)


def tuple_keys(fields: Fields) -> Iterable[Hashable]:
    """Every key under which a pattern that matches this tuple may look."""
    length = len(fields)
    yield length
    for position, value in enumerate(fields):
        if value is not OPAQUE:
            yield length, position, value
            yield length, position, TYPE, _family(type(value).__name__)


def pattern_keys(pattern: Pattern) -> list[Hashable]:
    """Keys that every matching tuple has. The last is the most telling."""
    length = len(pattern)
    by_type = [
        (length, position, TYPE, _family(names[0]))
        for position, (kind, names) in enumerate(pattern)
        if kind == TYPE and len(set(map(_family, names))) == 1
    ]
    by_value = [(length, position, value) for position, (kind, value) in enumerate(pattern) if kind == EQUAL]
    return [length, *by_type, *by_value]


def _family(type_name: str) -> str:
    return "int" if type_name == "bool" else type_name
