"""The calls behind users' tuple space operations. A taken tuple is on lease until its taker confirms."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from pyqs.space.bag import Bag, TupleEntry, pattern_keys, tuple_keys
from pyqs.space.patterns import Fields, Pattern, matches
from pyqs.space.space import Space
from pyqs.wire.blobs import Cargo
from pyqs.wire.endpoint import LATER, Call, Methods
from pyqs.wire.loop import Loop, Timer
from pyqs.wire.messages import Refs
from pyqs.wire.session import Session


@dataclass(eq=False)
class _Interest:
    """A take, a read or a notification that waits for a matching tuple. Its peer names it by `ticket`."""

    kind: str  # "take", "read", or an event: "on write", "on take", "on delete", "on all"
    pattern: Pattern
    call: Call
    ticket: int
    order: int
    timer: Timer | None = None


@dataclass
class _Account:
    interests: dict[int, _Interest] = field(default_factory=dict)
    leases: dict[int, TupleEntry] = field(default_factory=dict)


class TupleDesk:
    def __init__(self, loop: Loop, methods: Methods, space: Space, is_doomed: Callable[[Call], bool]) -> None:
        self._loop = loop
        self._is_doomed = is_doomed  # such a caller would take its tuple to the grave
        self._bag = Bag(space, lambda entry: self._announce("delete", entry))
        self._interests: dict[Hashable, dict[_Interest, None]] = {}
        self._accounts: dict[Session, _Account] = {}
        self._arrivals = 0
        methods.offer(self.write_tuple, self.await_tuple, self.read_tuples, self.keep_tuple, self.drop_ticket)

    def write_tuple(self, call: Call, fields: Fields, data: bytes | None, refs: Refs, ttl: float | None) -> None:
        entry = self._bag.write(fields, (data, Cargo.find(refs)), None if ttl is None else self._loop.now + ttl)
        self._announce("write", entry)
        self._offer(entry)

    def await_tuple(self, call: Call, ticket: int, kind: str, pattern: Pattern, timeout: float | None) -> object:
        """Answers with a tuple, or with None once the timeout has passed. An event is answered at once."""
        self._arrivals += 1
        interest = _Interest(kind, pattern, call, ticket, self._arrivals)
        waits = kind in ("take", "read")
        if waits and not self._is_doomed(call) and (entry := next(self._bag.find(pattern), None)):
            self._hand_over(interest, entry)
            return LATER
        self._account(call).interests[ticket] = interest
        self._interests.setdefault(pattern_keys(pattern)[-1], {})[interest] = None
        if timeout is not None:
            interest.timer = self._loop.call_later(timeout, lambda: self.drop_ticket(call, ticket))
        return LATER if waits else None

    def read_tuples(self, call: Call, pattern: Pattern) -> object:
        found = list(self._bag.find(pattern))
        call.reply([_shown(entry) for entry in found], [blob for entry in found for blob in entry.payload[1].blobs])
        return LATER

    def keep_tuple(self, call: Call, ticket: int) -> None:
        entry = self._account(call).leases.pop(ticket)
        self._bag.remove(entry)
        self._announce("take", entry)

    def drop_ticket(self, call: Call, ticket: int) -> None:
        """The peer no longer wants what it asked for. A tuple that was on its way goes back to its place."""
        self._drop(self._account(call), ticket)

    def _drop(self, account: _Account, ticket: int) -> None:
        if interest := account.interests.get(ticket):
            self._forget(account, interest)
            interest.call.reply(None)
        elif entry := account.leases.pop(ticket, None):
            self._bag.put_back(entry)
            self._offer(entry)

    def _offer(self, entry: TupleEntry) -> None:
        """Every waiting reader sees a tuple, and then the taker that has waited longest gets it."""
        takers = [each for each in self._interested(entry, "take") if not self._is_doomed(each.call)]
        for interest in self._interested(entry, "read") + takers[:1]:
            self._forget(self._account(interest.call), interest)
            self._hand_over(interest, entry)

    def _hand_over(self, interest: _Interest, entry: TupleEntry) -> None:
        if interest.kind == "take":
            self._bag.lease(entry, interest.call.session)
            self._account(interest.call).leases[interest.ticket] = entry
        interest.call.reply(_shown(entry), entry.payload[1].blobs)

    def _announce(self, event: str, entry: TupleEntry) -> None:
        for interest in self._interested(entry, f"on {event}", "on all"):
            assert interest.call.session
            interest.call.session.send("tuple", interest.ticket, event, _shown(entry), cargo=entry.payload[1].blobs)

    def _interested(self, entry: TupleEntry, *kinds: str) -> list[_Interest]:
        if not self._interests:
            return []
        nearby = (interest for key in tuple_keys(entry.fields) for interest in self._interests.get(key, ()))
        found = [each for each in nearby if each.kind in kinds and matches(each.pattern, entry.fields)]
        return sorted(found, key=lambda interest: interest.order)

    def _forget(self, account: _Account, interest: _Interest) -> None:
        key = pattern_keys(interest.pattern)[-1]
        del account.interests[interest.ticket], self._interests[key][interest]
        if not self._interests[key]:
            del self._interests[key]
        if interest.timer:
            interest.timer.cancel()

    def _account(self, call: Call) -> _Account:
        session = call.session
        assert session
        if session not in self._accounts:
            self._accounts[session] = _Account()
            session.on_end.append(lambda _: self._close_account(session))
        return self._accounts[session]

    def _close_account(self, session: Session) -> None:
        account = self._accounts[session]
        for ticket in [*account.interests, *account.leases]:
            self._drop(account, ticket)
        del self._accounts[session]


def _shown(entry: TupleEntry) -> tuple[Any, ...]:
    """(fields, the whole tuple's parcel if it is not plain, the context that loads it)."""
    data, cargo = entry.payload
    return entry.fields, data, cargo.refs[:1]
