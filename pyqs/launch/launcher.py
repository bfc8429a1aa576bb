"""What every way of starting nodes has in common."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from pyqs.launch.description import Node
from pyqs.wire.address import Address

_RESTARTS = 3
_HEALTHY_SECONDS = 60


@dataclass
class Target:
    """The server that nodes are started for. Its callbacks may be used from any thread."""

    address: Address
    key: str | None
    node_died: Callable[[str], None]  # given `NodeSettings.id`: its tasks go back without a grace period
    has_work: Callable[[], bool]
    leftovers: list[str] = field(default_factory=list)  # local folders that a killed owner would leave
    # A descriptor for its own messages. With None a local node shares ours, and only a remote one's last are shown.
    output: Callable[[Node], int | None] = lambda node: None
    name_of: Callable[[Node], str | None] = lambda node: None  # what the user calls it
    is_ours: bool = True  # the server ends when this process does, so a node need never give up on it


class Launcher(Protocol):
    name: str

    def run(self, on_up: Callable[[], None]) -> None:
        """Start the node, call `on_up` once it runs or is queued, and keep it going until `stop`.

        This has a thread to itself. It returns when the node has ended in good order, and raises a
        `pyqs.Error` with the reason if the node cannot be started or kept.
        """

    def stop(self) -> None:
        """Make `run` end the node and return. This does not wait."""

    def kill(self) -> None:
        """Make `run` return at once, since `stop` has not been enough."""


class Restarts:
    """A node is replaced a few times in a row. One that has lived for a minute starts the count again."""

    def __init__(self) -> None:
        self._deaths, self._born = 0, time.monotonic()

    def allow_another(self) -> bool:
        """Count a death. The next node's life is measured from now."""
        now = time.monotonic()
        self._deaths = self._deaths + 1 if now - self._born < _HEALTHY_SECONDS else 1
        self._born = now
        return self._deaths <= _RESTARTS
