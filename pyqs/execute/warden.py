"""The far end of a server over SSH. It runs on that host, under the pyqs that is installed there.

A request is one line of JSON on standard input: `hold` a server for its owner, `rejoin` the warden that
holds one after a dropped link, or `leave` one running by itself.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

from pyqs import config
from pyqs.errors import Error, Refused, Unreachable
from pyqs.execute.local_server import PYQS_SERVER, LocalServer
from pyqs.execute.logs import STDERR, STDOUT, make_log_folder
from pyqs.execute.shipment import unpack
from pyqs.launch.host.boot import DOOR
from pyqs.launch.host.keeper import Keeper
from pyqs.launch.local import start_python
from pyqs.launch.script import MARK
from pyqs.wire import sockets
from pyqs.wire.address import Address
from pyqs.wire.identity import check_compatible
from pyqs.wire.loop import READ

_PIECE, _PIPE_FULL = 1 << 16, 1 << 20
_DIAL_SECONDS = 5
_EXIT_SECONDS = 10


def main() -> int:
    request = json.loads(sys.stdin.buffer.readline())
    try:
        check_compatible(request["owner"])
        if "leave" in request:
            return _leave(request["leave"], request["flags"], request["output"])
        if "rejoin" in request:
            _rejoin(request["rejoin"])
        else:
            _hold(request["hold"], request["patience"])
    except (Error, OSError) as error:
        with contextlib.suppress(OSError):
            print(error, file=sys.stderr, flush=True)
        return 1
    return 0


class Warden:
    """A server as a keeper's charge. Connections come from the owner instead of going to it.

    Its news is `listening`, `output STREAM TEXT` and `ended STATUS`. The owner's further note is `signal NAME`.
    """

    def __init__(self, shipment: dict[str, Any], folder: Path) -> None:
        self._address: Address | None = None
        self._signalled: set[int] = set()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        spec = unpack(shipment, folder)
        if not spec.options.keys() & {"host", "port", "unix"}:
            spec.options["unix"] = str(folder / "server")
        pipes = {stream: os.pipe() for stream in (STDOUT, STDERR)}
        self._outlets = {stream: outlet for stream, (outlet, _) in pipes.items()}
        self._server = LocalServer(spec, folder, pipes[STDOUT][1], pipes[STDERR][1], reads_input=False)

    def start(self, keeper: Keeper) -> None:
        self._keeper = keeper
        keeper.on_note = self._hear
        for outlet in self._outlets.values():
            os.set_blocking(outlet, False)
        self._pace_output()
        self._follower.start()

    def stop(self) -> None:
        """If the server has not ended by the time that we do, its minder sees to it."""
        self._server.signal(signal.SIGTERM)
        self._follower.join(_EXIT_SECONDS)

    def _follow(self) -> None:
        self._address = self._server.wait_for_address()
        if self._address:
            self._keeper.loop.post(self._keeper.report, "listening")
        self._keeper.loop.post(self._ended, self._server.wait())

    def _ended(self, status: int) -> None:
        for stream in self._outlets:
            self._forward(stream, _PIPE_FULL)
        self._keeper.report("ended", status)

    def _pace_output(self) -> None:
        events = 0 if self._keeper.owner_is_behind else READ  # meanwhile, output waits in the server's pipes
        for stream, outlet in self._outlets.items():
            self._keeper.loop.watch(outlet, events, partial(self._forward, stream, _PIECE))

    def _forward(self, stream: int, size: int, _events: int = READ) -> None:
        with contextlib.suppress(BlockingIOError):
            self._keeper.report("output", stream, os.read(self._outlets[stream], size).decode("latin-1"))
            self._pace_output()

    def dial(self) -> socket.socket:
        assert self._address
        try:
            return sockets.connect(self._address, self._server.key, _DIAL_SECONDS)
        except Refused as error:
            self._keeper.report("output", STDERR, f"{error}\n")
            raise Unreachable(str(error)) from None

    def _hear(self, note: list[Any]) -> None:
        match note:
            case "signal", name if (number := signal.Signals[name]) not in self._signalled:
                self._signalled.add(number)
                self._server.signal(number)
            case "shown", _:
                self._pace_output()


def _hold(shipment: dict[str, Any], patience: float) -> None:
    with tempfile.TemporaryDirectory(prefix="pyqs-") as folder:
        door, address = sockets.listen(Address(path=os.path.join(folder, DOOR)))
        warden = Warden(shipment, Path(folder))
        with _call_at(address.path):
            Keeper(door, patience, dial=warden.dial).keep(warden)


def _rejoin(door: str) -> None:
    with _call_at(door) as warden:
        warden.settimeout(None)
        warden.recv(1)  # sshd would end the session with this process


def _call_at(door: str) -> socket.socket:
    """Tell the owner where the warden is, and hand the warden our standard input and output."""
    warden = sockets.connect(Address(path=door), None, _DIAL_SECONDS)
    os.write(1, os.fsencode(f"\n{MARK}{door}\n"))
    socket.send_fds(warden, [b"!"], [0, 1])
    return warden


def _leave(shipment: dict[str, Any], flags: list[str], output: str) -> int:
    spec = unpack(shipment, config.directory("state", "definitions", shipment["origin"], ".inputs"))
    folder = make_log_folder(output)
    defaults = [f"--log-file={folder / 'server.log'}", f"--uri-file={folder / 'uri'}", "--detach"]
    server = start_python(spec.place, PYQS_SERVER, *defaults, *spec.argv(flags), stdin=subprocess.DEVNULL)
    if server.wait() == 0 and (folder / "uri").exists():
        print((folder / "uri").read_text(), end="")
        print(f"the server goes on, with its output in {folder} there", file=sys.stderr)
    return server.returncode
