"""A `pyqs-server` on an SSH host. Here it is dialled at a private socket, which leads through the SSH connection."""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from queue import SimpleQueue
from typing import Any

from pyqs.errors import Error, Unreachable
from pyqs.execute.logs import STDERR, STDOUT
from pyqs.execute.options import ServerSpec
from pyqs.execute.shipment import pack
from pyqs.launch.description import Node
from pyqs.launch.multiplexer import Multiplexer
from pyqs.launch.pipe import OnStderr, Pipe
from pyqs.launch.shell import Shell, read_mark
from pyqs.wire.address import Address
from pyqs.wire.identity import identity
from pyqs.wire.loop import Loop
from pyqs.wire.stream import Listener, Receiver, Stream

log = logging.getLogger("pyqs")

_REDIAL_SECONDS = 0.5
_FAREWELL_SECONDS = 2

# The first Python of the right version need not be the one with pyqs. The arguments are others to try.
_START_WARDEN = """
import importlib.util, os, shutil, sys
if importlib.util.find_spec("pyqs"):
    from pyqs.execute.warden import main
    sys.exit(main())
for at, program in enumerate(map(shutil.which, sys.argv[1:]), 2):
    python = program and os.path.join(os.path.dirname(os.path.realpath(program)), "python")
    if python and os.path.exists(python):
        os.execv(python, [python, *sys.orig_argv[1:4], *sys.argv[at:]])
sys.exit(f"pyqs is not installed for {sys.executable}; install pyqs-cluster there, or name another `python`")
"""


def ask_warden(shell: Shell, place: Node, request: dict[str, Any], on_stderr: OnStderr | None = None) -> Pipe:
    others = [] if place.python else ["pyqs-server", os.path.join(os.path.dirname(sys.executable), "pyqs-server")]
    pipe = shell.run(["-P", "-c", _START_WARDEN, *others], python=True, on_stderr=on_stderr)
    try:
        pipe.sock.sendall(json.dumps(request | {"owner": identity()}, default=str).encode() + b"\n")
    except ConnectionError:
        pipe.wait(_FAREWELL_SECONDS)  # it has ended, and says why
    return pipe


class RemoteServer:
    """`wait_for_address` and `wait` do the work, in one thread: logging in, passing output on, dialling again."""

    key: str | None = None

    def __init__(self, spec: ServerSpec, stdout: int, stderr: int) -> None:
        self._place, self._shipment = spec.place, pack(spec)
        self._output = {STDOUT: stdout, STDERR: stderr}
        self._shell, self._loop = Shell(spec.place), Loop()
        self._folder = tempfile.TemporaryDirectory(prefix="pyqs-")
        self._listener = Listener(self._loop, Address(path=os.path.join(self._folder.name, "socket")), self._carry)
        self._notes: SimpleQueue[list[Any] | None] = SimpleQueue()  # None: the link has dropped
        self._pipe: Pipe | None = None
        self._link: Multiplexer | None = None
        self._signals: list[str] = []
        self._stopping = threading.Event()
        self._door = ""
        self._heard = 0
        self._status: int | None = None

    def wait_for_address(self) -> Address | None:
        self._loop.start("pyqs-tunnel")
        try:
            self._connect({"hold": self._shipment, "patience": self._place.patience})
        except Error as error:
            self._fail(error)
        while self._status is None:
            if self._hear() == "listening":
                return self._listener.address
        return None

    def wait(self) -> int:
        while self._status is None:
            self._hear()
        if self._pipe and self._link and self._link.is_open:
            self._loop.post(self._tell, "stop")
            self._pipe.wait(_FAREWELL_SECONDS)  # for the warden to clear up
        self._loop.post(self._listener.close)
        self._loop.stop()
        self._hang_up()
        self._folder.cleanup()
        return self._status

    def signal(self, number: int) -> None:
        self._stopping.set()
        self._loop.post(self._pass_on, signal.Signals(number).name)

    def _hear(self) -> str | None:
        note = self._notes.get()
        if note is None:
            self._redial()
            return None
        kind, *details = note
        self._heard += 1
        if kind == "output":
            os.write(self._output[details[0]], details[1].encode("latin-1"))
        elif kind == "ended":
            self._status = details[0]
        self._loop.post(self._tell, "shown", self._heard)
        return str(kind)

    def _connect(self, request: dict[str, Any]) -> None:
        pipe = self._pipe = ask_warden(self._shell, self._place, request)
        if not (door := read_mark(pipe)):
            cut_off = pipe.wait(_FAREWELL_SECONDS) in (None, 255)
            raise Unreachable(f"unreachable: {pipe.stderr}") if cut_off else Error(str(pipe.stderr))
        self._door = door
        self._loop.call(self._attach, pipe.sock.fileno())

    def _redial(self) -> None:
        log.warning("lost the link to the server on %s; trying for up to %g s", self._place.ssh, self._place.patience)
        deadline = time.monotonic() + self._place.patience
        while True:
            self._hang_up()
            try:
                return self._connect({"rejoin": self._door})
            except Error as error:
                hopeless = not isinstance(error, Unreachable) or time.monotonic() > deadline
                if hopeless or self._stopping.wait(_REDIAL_SECONDS):
                    return self._fail(Error(f"it is lost; --resume goes on from what it had finished\n  {error}"))

    def _hang_up(self) -> None:
        if self._pipe:
            self._pipe.close()
            self._pipe = None

    def _fail(self, error: Error) -> None:
        if self._stopping.is_set():
            self._status = -signal.SIGTERM
        else:
            log.error("the server on %s: %s", self._place.ssh, error)
            self._status = 1

    # On the loop's thread

    def _attach(self, fd: int) -> None:
        self._link = Multiplexer(self._loop, fd, fd, on_note=self._notes.put, on_close=lambda: self._notes.put(None))
        self._tell("from", self._heard)
        self._tell("shown", self._heard)
        for name in self._signals:
            self._tell("signal", name)

    def _carry(self, stream: Stream) -> Receiver:
        assert self._link
        if not self._link.is_open:
            self._loop.post(stream.close)  # whoever dialled will try again
        return self._link.carry(stream)

    def _tell(self, *note: Any) -> None:
        if self._link and self._link.is_open:
            self._link.tell(*note)

    def _pass_on(self, name: str) -> None:
        self._signals.append(name)
        self._tell("signal", name)
        if not (self._link and self._link.is_open):
            self._shell.cancel()
