"""The seam between one connection's rules and its socket."""

from collections.abc import Callable
from typing import Protocol


class Peer(Protocol):
    """The connection, as the rules see it."""

    def send(self, data: bytes) -> None:
        """Queue bytes. They leave once the journal has every change made so far."""

    def hang_up(self) -> None:
        """Read no more, and close once all replies have left."""

    def resume(self) -> None:
        """The session is no longer blocked."""


class Session(Protocol):
    """The rules, as the connection sees them."""

    unread: bytearray  # the connection appends what arrives
    blocked: bool  # a request waits for its reply, and those behind it wait too

    def step(self) -> bool:
        """Carry out the next request in `unread`. False if there is no whole one."""

    def end_input(self) -> None:
        """The peer will send no more, so nothing may block."""

    def close(self) -> None:
        """The connection is gone."""


OpenSession = Callable[[Peer, int, str], Session]
"""Makes the session of a new connection, given also its descriptor and the address that it comes from."""
