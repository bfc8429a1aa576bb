"""The tuple space as users see it, from the server, a client or a task."""

import itertools
import re
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any, Self

from pyqs.client.scope import find_scope
from pyqs.errors import UsageError, kind_of
from pyqs.packing import parcel
from pyqs.packing.packer import Packer, blame
from pyqs.space.patterns import ANY, EQUAL, OPAQUE, RANGE, REGEX, TYPE, Pattern
from pyqs.wire.blobs import NO_CARGO, Blob
from pyqs.wire.link import Link

Tuple = tuple[Any, ...]

_LONGEST_FIELD = 64 * 1024 * 1024  # plain fields travel inside one message, and are indexed
_PLAIN = (type(None), bool, int, float, complex, str, bytes, tuple)
_EVENTS = ("write", "take", "delete", "all")


class TupleSpace:
    def __init__(self, link: Link, packer: Packer) -> None:
        self._link, self._packer = link, packer
        self._tickets = itertools.count(1)
        self._notifications: dict[int, Notification] = {}
        link.routes["tuple"] = self._on_event

    def write(self, value: Tuple, ttl: float | None = None) -> None:
        """Add a tuple, which vanishes after `ttl` seconds if that is given."""
        value = _as_tuple(value, "what is written")
        fields = tuple(map(_plain, value))
        data, cargo = None, NO_CARGO
        if any(field is not original for field, original in zip(fields, value, strict=True)):
            try:
                data, cargo, _ = self._packer.pack(value)
            except Exception as error:
                blame(error, ((f"field {index}", field) for index, field in enumerate(value, 1)), self.write)
        self._link.ask("write_tuple", fields, data, cargo.refs, _seconds(ttl, "ttl"), cargo=cargo)

    def take(self, pattern: Tuple, timeout: float | None = None) -> Tuple:
        """Remove and return the oldest match, waiting for one if need be."""
        return self._await("take", pattern, timeout)

    def read(self, pattern: Tuple, timeout: float | None = None) -> Tuple:
        return self._await("read", pattern, timeout)

    def read_all(self, pattern: Tuple) -> list[Tuple]:
        found, _blobs = self._link.question("read_tuples", _encode(pattern)).result()
        return [_load(*shown) for shown in found]

    def notify(self, event: str | None, pattern: Tuple) -> "Notification":
        """Follow "write", "take" or "delete" (expiry) events of matching tuples; "all" or None gives them all."""
        if (event := event or "all") not in _EVENTS:
            raise UsageError(f"{event!r} is not an event; they are {', '.join(_EVENTS)}")
        ticket = next(self._tickets)
        notification = self._notifications[ticket] = Notification(self, ticket)
        self._link.ask("await_tuple", ticket, f"on {event}", _encode(pattern), None)
        return notification

    def end_notifications(self) -> None:
        for notification in list(self._notifications.values()):
            notification.close()

    def _await(self, kind: str, pattern: Tuple, timeout: float | None) -> Tuple:
        request = kind, _encode(pattern), _seconds(timeout, "timeout")
        ticket = next(self._tickets)
        try:
            shown, _blobs = self._link.question("await_tuple", ticket, *request).result()
            if shown is None:
                raise TimeoutError(f"no tuple matched {pattern!r} within {timeout} s")
            value = _load(*shown)
        except BaseException:
            self._link.tell("drop_ticket", ticket)
            raise
        if kind == "take":
            self._link.ask("keep_tuple", ticket)  # waited for: were we to die first, it would be taken twice
        return value

    def _on_event(self, notice: Tuple, blobs: tuple[Blob, ...]) -> None:
        if notification := self._notifications.get(notice[1]):
            notification._events.put((notice[2], notice[3], blobs))


class Notification:
    """An iterator of (event, tuple). Close it when you are done, or use `with`."""

    def __init__(self, space: TupleSpace, ticket: int) -> None:
        self._space, self._ticket = space, ticket
        self._events: SimpleQueue[Any] = SimpleQueue()

    def get(self, timeout: float | None = None) -> tuple[str, Tuple]:
        try:
            event, shown, _blobs = self._events.get(timeout=timeout)
        except Empty:
            raise TimeoutError(f"no event came within {timeout} s") from None
        if event == "close":
            self._events.put((event, shown, ()))
            return event, ()
        return event, _load(*shown)

    def close(self) -> None:
        if self._space._notifications.pop(self._ticket, None):
            self._space._link.tell("drop_ticket", self._ticket)
            self._events.put(("close", None, ()))

    def __iter__(self) -> Iterator[tuple[str, Tuple]]:
        return iter(self.get, ("close", ()))

    def __next__(self) -> tuple[str, Tuple]:
        return next(iter(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load(fields: Tuple, data: bytes | None, context: tuple[str, ...]) -> Tuple:
    if data is None:
        return fields
    if scope := find_scope():  # the tuple may hold a class of the script's that this task does not use
        scope.worlds.borrow(context[0])
    value: Tuple = parcel.load(data)
    return value


def _plain(value: Any) -> Any:
    """The value itself if it is plain data, its plain equal if it has one (as NumPy's numbers do), or `OPAQUE`."""
    if type(value) in (str, bytes) and len(value) > _LONGEST_FIELD:
        raise UsageError(f"a field of {len(value):,} characters or bytes is too long to match on; put it in a list")
    if type(value) in _PLAIN[:-1]:
        return value
    if isinstance(value, tuple):
        items = tuple(map(_plain, value))
        if any(item is OPAQUE for item in items):
            return OPAQUE
        return value if type(value) is tuple and all(a is b for a, b in zip(items, value, strict=True)) else items
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and type(value.item()) in _PLAIN:
        return value.item()
    return OPAQUE


def _encode(pattern: Tuple) -> Pattern:
    return tuple(map(_encode_field, _as_tuple(pattern, "a pattern")))


def _encode_field(field: Any) -> tuple[int, Any]:
    if field is None or field is object:
        return ANY, None
    if isinstance(field, type) and (names := [kind.__name__ for kind in _PLAIN if issubclass(kind, field)]):
        return TYPE, tuple(names)
    if isinstance(field, re.Pattern):
        return REGEX, (field.pattern, int(field.flags))
    if isinstance(field, range):
        return RANGE, (field.start, field.stop, field.step)
    if (value := _plain(field)) is OPAQUE:
        raise UsageError(
            f"{field!r} in a pattern can match nothing: only None matches a field that is not "
            "a number, a string, bytes or a tuple of those"
        )
    return EQUAL, value


def _as_tuple(value: object, what: str) -> Tuple:
    if not isinstance(value, tuple | list):
        raise UsageError(f"{what} must be a tuple, not {kind_of(value)}: write ({value!r},)")
    return tuple(value)


def _seconds(value: float | None, name: str) -> float | None:
    if value is not None and not value >= 0:
        raise UsageError(f"{name} must be a number of seconds, not {value!r}")
    return None if value is None else float(value)
