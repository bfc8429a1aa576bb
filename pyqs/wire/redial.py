"""A channel that dials again when its connection breaks."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pyqs.errors import Unreachable
from pyqs.wire.address import Address
from pyqs.wire.channel import Channel

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5


class Redialler:
    """For one thread at a time, and for work that is safe to repeat: a lost reply looks like a lost request."""

    def __init__(
        self,
        address: Address,
        key: str | None,
        patience: float,
        *,
        may_spin: bool = False,
        greet: Callable[[Channel], object] = lambda channel: None,
        on_trouble: Callable[[Unreachable], object] = lambda error: None,
    ) -> None:
        self.patience, self._may_spin = patience, may_spin
        self._address, self._key, self._greet, self._on_trouble = address, key, greet, on_trouble
        self._channel: Channel | None = None
        self._closed = threading.Event()

    def call(self, method: str, *args: Any) -> Any:
        return self.attempt(lambda channel: channel.call(method, *args))

    def attempt(self, work: Callable[[Channel], T]) -> T:
        """Do `work` on a connection, from its start on a new one if need be, until patience runs out."""
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                if not self._channel:
                    self._channel = Channel(self._address, self._key, may_spin=self._may_spin)
                    self._greet(self._channel)
                if self._closed.is_set():
                    raise Unreachable("the link has been closed")
                return work(self._channel)
            except Unreachable as error:
                self._hang_up()
                if deadline is None and not self._closed.is_set():
                    deadline = time.monotonic() + self.patience
                    self._on_trouble(error)
                if time.monotonic() >= (deadline or 0) or self._closed.wait(pause):
                    raise
                pause = min(1.3 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        """Any thread may call this; work in progress raises `Unreachable`."""
        self._closed.set()
        if channel := self._channel:
            channel.interrupt()

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    __del__ = _hang_up
