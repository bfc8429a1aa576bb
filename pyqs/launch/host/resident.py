"""A node on the keeper's own host."""

import contextlib
import math
import os
import select
import signal
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from pyqs.launch.pipe import Tail
from pyqs.node.settings import NodeSettings
from pyqs.wire.address import Address
from pyqs.wire.loop import READ
from pyqs.wire.stream import Listener, Receiver, Stream

if TYPE_CHECKING:
    from pyqs.launch.host.keeper import Keeper

_STOP_SECONDS = 2


def settings_in(folder: str, given: dict[str, Any]) -> NodeSettings:
    """The settings of a node whose files are in that folder."""
    settings = NodeSettings(**given)
    settings.load = [os.path.join(folder, name) for name in settings.load]
    settings.path = [*sys.path, os.getcwd()]
    return settings


class Resident:
    def __init__(self, folder: str, order: dict[str, Any]) -> None:
        self._address = Address(path=os.path.join(folder, "socket"))
        settings = self._settings = settings_in(folder, order["settings"])
        settings.uri = self._address.uri
        settings.lifeline, settings.leftovers = True, [folder]
        settings.patience = math.inf  # the keeper has the patience, and cuts the lifeline
        self._output = Tail()
        self._pid: int | None = None
        self._has_called = False

    def start(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        Listener(keeper.loop, self._address, self._relay)
        lifeline, self._lifeline = os.pipe()
        self._ear, mouth = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._be_node(lifeline, mouth)
        os.close(lifeline)
        os.close(mouth)
        keeper.loop.watch(self._ear, READ, self._listen)
        self._look()

    def stop(self) -> None:
        if self._pid:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._lifeline, b"\n")
            while select.select([self._ear], [], [], _STOP_SECONDS)[0] and os.read(self._ear, 65536):
                pass
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _be_node(self, lifeline: int, mouth: int) -> NoReturn:
        status = 1
        try:
            for fd, number in (lifeline, 0), (mouth, 1), (mouth, 2):
                os.dup2(fd, number)
            from pyqs.node import forker, main

            for fd in forker.open_fds() - {0, 1, 2}:
                os.close(fd)  # the objects that own them live on in this stack, which never unwinds
            status = main.run(self._settings)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)

    def _relay(self, stream: Stream) -> Receiver:
        receiver = self._keeper.relay(stream)  # first, so that a server that refuses the node is heard of before "up"
        if not self._has_called:
            self._has_called = True
            self._keeper.report("up")
        return receiver

    def _listen(self, _events: int) -> None:
        if data := os.read(self._ear, 65536):
            self._output.add(data)
            self._keeper.pass_on(data)
        else:
            self._keeper.loop.watch(self._ear, 0)
            self._look(0.01)

    def _look(self, pause: float = 1) -> None:
        """The end of its output is only a hint that the node has ended: a task's daemon may hold it open."""
        if not self._pid:
            return
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid:
            self._pid = None
            self._keeper.report("ended", os.waitstatus_to_exitcode(status), str(self._output))
        else:
            self._keeper.loop.call_later(pause, lambda: self._look(pause))
