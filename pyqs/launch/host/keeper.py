"""The process that outlives the SSH connection on a host, so that a new connection can take its place.

It looks after a charge (a node, or Slurm jobs), and relays the charge's connections to the owner. When the
owner says so, or has been gone for the node's patience, it ends the charge and removes its files.

The owner's notes are `from N` (resend the news after the first N), `shown N` (forget the first N), `work BOOL` and
`stop`. The news is `up`, `said TEXT`, `died NODE_ID`, `warning TEXT`, `failed TEXT` and `ended STATUS OUTPUT`.
"""

import os
import shutil
import signal
import socket
from collections.abc import Callable
from typing import Any, Protocol

from pyqs.launch.host.boot import DOOR
from pyqs.launch.multiplexer import Multiplexer
from pyqs.wire import sockets
from pyqs.wire.address import Address
from pyqs.wire.loop import READ, Loop, Timer
from pyqs.wire.stream import Receiver, Stream

_FIRST_CALL_SECONDS = 10
_MOST_UNSHOWN = 64  # pieces of news


class Charge(Protocol):
    def start(self, keeper: "Keeper") -> None: ...

    def stop(self) -> None:
        """Return when nothing of it is left."""


def start(folder: str, order: dict[str, Any]) -> None:
    """Fork a keeper, and return once it can be called at its door."""
    charge: Charge
    if "sbatch" in order:
        from pyqs.launch.host.jobs import Jobs

        charge = Jobs(folder, order)
    else:
        from pyqs.launch.host.resident import Resident

        charge = Resident(folder, order)
    door, _ = sockets.listen(Address(path=os.path.join(folder, DOOR)))
    if os.fork():
        door.close()
        return
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in 0, 1, 2:
            os.dup2(nothing, fd)
        os.close(nothing)
        Keeper(door, order["settings"]["patience"], owner_is_here=order["owner_is_here"]).keep(charge)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


class Keeper:
    """`dial` is for a charge that the owner connects to. `on_note` lets a charge hear the owner's notes too."""

    def __init__(
        self,
        door: socket.socket,
        patience: float,
        *,
        owner_is_here: bool = False,
        dial: Callable[[], socket.socket] | None = None,
    ) -> None:
        self.loop = Loop()
        self.has_work = False
        self.on_note: Callable[[list[Any]], object] = lambda note: None
        self._door, self._patience, self._owner_is_here, self._dial = door, patience, owner_is_here, dial
        self._news: list[tuple[Any, ...]] = []  # what the owner has not shown yet
        self._shown = 0
        self._link: Multiplexer | None = None
        self._owner_is_listening = False
        self._give_up: Timer = self.loop.call_later(_FIRST_CALL_SECONDS, self.loop.stop)

    def keep(self, charge: Charge) -> None:
        self.loop.watch(self._door.fileno(), READ, self._answer_door)
        try:
            charge.start(self)
        except Exception as error:  # this process has no output, so the owner must be told
            self.report("failed", str(error))
        for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
            signal.signal(number, lambda *_: self.loop.stop())
        self.loop.run()
        charge.stop()

    def report(self, *news: Any) -> None:
        """Tell the owner, now or when it is back."""
        self._news.append(news)
        if self._link and self._owner_is_listening:
            self._link.tell(*news)

    @property
    def owner_is_behind(self) -> bool:
        return len(self._news) >= _MOST_UNSHOWN

    def pass_on(self, output: bytes) -> None:
        """A node's own messages. They are only for a log, so a flood is dropped before it can fill our memory."""
        if output and not self.owner_is_behind:
            self.report("said", output.decode("latin-1"))

    def relay(self, stream: Stream) -> Receiver:
        if self._link:
            return self._link.carry(stream)
        self.loop.post(stream.close)  # the node will dial again
        return _Nobody()

    def _answer_door(self, _events: int) -> None:
        caller, _ = self._door.accept()
        _, fds, _, _ = socket.recv_fds(caller, 1, 2)
        if not fds:
            caller.close()
            return
        if self._link:
            self._link.close()
        self._give_up.cancel()
        self._link = Multiplexer(
            self.loop, fds[0], fds[1], dial=self._dial, on_note=self._obey, on_close=self._on_close(caller)
        )
        for fd in fds:
            os.close(fd)

    def _on_close(self, caller: socket.socket) -> Callable[[], None]:
        def wait_for_owner() -> None:
            caller.close()
            assert self._link
            # With no network in between, only the owner's death closes the stream.
            owner_is_dead = self._owner_is_here and not self._link.fell_silent
            self._link, self._owner_is_listening = None, False
            self._give_up = self.loop.call_later(0 if owner_is_dead else self._patience, self.loop.stop)

        return wait_for_owner

    def _obey(self, note: list[Any]) -> None:
        match note:
            case "from", heard if self._link:
                self._owner_is_listening = True
                for news in self._news[heard - self._shown :]:
                    self._link.tell(*news)
            case "shown", count:
                del self._news[: count - self._shown]
                self._shown = count
            case "work", has_work:
                self.has_work = has_work
        self.on_note(note)
        if note == ["stop"]:
            self.loop.stop()  # after `on_note`, so that its last news is still sent


class _Nobody:
    """The receiver of a connection that is being turned away."""

    def received(self, data: bytes) -> None:
        pass

    def drained(self) -> None:
        pass

    def closed(self) -> None:
        pass
