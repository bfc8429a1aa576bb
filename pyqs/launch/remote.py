"""Nodes that are started through a keeper: on an SSH host, or in Slurm jobs. See `host.keeper` for the notes."""

import contextlib
import dataclasses
import inspect
import logging
import marshal
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from pyqs.errors import Error, Unreachable
from pyqs.launch import bundle, hosts, script
from pyqs.launch.description import Node
from pyqs.launch.host import boot, job
from pyqs.launch.launcher import Restarts, Target
from pyqs.launch.multiplexer import Multiplexer
from pyqs.launch.pipe import Pipe
from pyqs.launch.sbatch import sbatch_flags
from pyqs.launch.shell import LOGIN_SECONDS, Shell, explain, read_mark
from pyqs.node.signals import describe_exit
from pyqs.wire import sockets
from pyqs.wire.loop import Loop

log = logging.getLogger("pyqs")

_BOOT = ["-P", "-c", "import marshal, sys; exec(marshal.load(sys.stdin.buffer))", "pyqs"]
_DIAL_SECONDS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0


class _Lost(Error):
    """The node is gone through no fault in its settings, so another may be started."""


class RemoteLauncher:
    def __init__(self, node: Node, target: Target) -> None:
        self._host, given = node.ssh or "Slurm", target.name_of(node)
        self.name = self._host if given in (None, self._host) else f"{given} on {self._host}"
        self._output = target.output(node)
        node = hosts.resolve(node)
        node.check_count()
        self._node = node if node.ssh or node.python else dataclasses.replace(node, python=sys.executable)
        self._target = target
        self._shell = Shell(self._node)
        self._stopping = threading.Event()
        self._folder: str | None = None  # the keeper's, on its host
        self._visit: _Visit | None = None
        self._server_away_since: float | None = None

    def run(self, on_up: Callable[[], None]) -> None:
        restarts = Restarts()
        while True:
            try:
                self._keep_one(on_up)
                return
            except Error as error:
                if self._stopping.is_set():
                    return
                if not isinstance(error, _Lost) or not restarts.allow_another():
                    raise
                log.warning("%s: %s; starting another", self.name, error)

    def stop(self) -> None:
        self._stopping.set()
        if visit := self._visit:
            visit.dismiss()
        # Once there is a keeper, it is worth a short wait to tell it, or it would wait out its patience.
        if not self._folder:
            self.kill()

    def kill(self) -> None:
        self._shell.cancel()

    def _keep_one(self, on_up: Callable[[], None]) -> None:
        """One keeper's life, over as many connections as it takes."""
        self._folder = None
        order, files = self._order()
        threading.Thread(target=bundle.code, name="pyqs-bundle", daemon=True).start()  # while ssh logs in
        pipe = self._call(LOGIN_SECONDS, lambda: ([bundle.code(), bundle.archive(files)], order))
        heard = 0
        try:
            while True:
                with contextlib.closing(pipe):
                    visit = self._visit = _Visit(self.name, pipe, self._target, heard, on_up, self._dial, self._log)
                    if self._stopping.is_set():
                        visit.dismiss()
                    visit.run()
                if visit.error:
                    raise visit.error
                if visit.is_over:
                    return
                heard = visit.heard
                pipe = self._call_again()
        finally:
            self._target.node_died(order["settings"]["id"])

    def _order(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        node = self._node
        settings = node.settings("", None)
        settings.load, files = bundle.load_files(settings.load)
        order: dict[str, Any] = {"owner_is_here": node.ssh is None}
        if node.slurm is None:
            settings.host = self._host
        else:
            from pyqs.wire.keys import make_key

            order |= {"sbatch": sbatch_flags(node.slurm), "count": int(node.count)}
            files["key.pem"] = make_key()  # for these jobs alone: the user's own key never leaves this machine
            files["start.sh"] = os.fsencode(script.script(node, ["-P", "-c", job.START], python=True))
        return order | {"settings": dataclasses.asdict(settings)}, files

    def _call(self, login_seconds: float, luggage: Callable[[], tuple[list[bytes], dict[str, Any]]]) -> Pipe:
        """A pipe to the keeper, which is started from `luggage` if there is none yet."""
        pipe = self._shell.run(_BOOT, python=True, on_stderr=self._log, login_seconds=login_seconds)
        with contextlib.suppress(ConnectionError):
            greeting = script.MARK, self._folder, *luggage()
            pipe.sock.sendall(marshal.dumps(inspect.getsource(boot)) + marshal.dumps(greeting))
        answer = read_mark(pipe)
        if answer not in (None, "gone"):
            self._folder = answer
            return pipe
        with contextlib.closing(pipe):
            raise _Lost("its node is gone") if answer else explain(self._node, pipe, "ready")

    def _call_again(self) -> Pipe:
        log.info("%s: the connection was lost; dialling again", self.name)
        deadline, pause = time.monotonic() + self._node.patience, _FIRST_PAUSE
        login_seconds = 5.0  # short at first: an attempt that hangs uses up the grace period
        while True:
            try:
                return self._call(login_seconds, lambda: ([], {}))
            except Unreachable as error:
                if time.monotonic() > deadline or self._stopping.wait(pause):
                    raise Unreachable(
                        f"the connection was lost, and for {self._node.patience:g} s it was {error}"
                    ) from None
            pause, login_seconds = min(2 * pause, _LONGEST_PAUSE), min(login_seconds + 2, LOGIN_SECONDS)

    def _dial(self) -> socket.socket:
        """The server, for the node. It raises `Unreachable` where the node is to try again."""
        try:
            sock = sockets.connect(self._target.address, self._target.key, _DIAL_SECONDS)
        except Unreachable as error:
            since = self._server_away_since = self._server_away_since or time.monotonic()
            if not self._target.is_ours and time.monotonic() - since >= self._node.patience:
                raise Error(str(error)) from None
            raise
        self._server_away_since = None
        return sock

    def _log(self, output: bytes) -> None:
        if self._output is not None:
            with contextlib.suppress(OSError):  # a full disk must not cost the node
                os.write(self._output, output)


class _Visit:
    """One connection to a keeper."""

    def __init__(
        self,
        name: str,
        pipe: Pipe,
        target: Target,
        heard: int,
        on_up: Callable[[], None],
        dial: Callable[[], socket.socket],
        on_output: Callable[[bytes], None],
    ) -> None:
        self.heard = heard
        self.is_over = False
        self.error: Error | None = None
        self._name, self._target, self._on_up = name, target, on_up
        self._dial_server, self._on_output = dial, on_output
        self._loop = Loop()
        fd = pipe.sock.fileno()
        self._link = Multiplexer(self._loop, fd, fd, dial=self._dial, on_note=self._hear, on_close=self._loop.stop)

    def run(self) -> None:
        self._link.tell("from", self.heard)
        self._tell_of_work()
        self._loop.run()

    def dismiss(self) -> None:
        """From any thread. The keeper hangs up when it has cleaned up."""
        self._loop.post(self._end, None)

    def _end(self, error: Error | None) -> None:
        if not self.is_over:
            self.is_over, self.error = True, error
            self._link.tell("stop")

    def _dial(self) -> socket.socket:
        try:
            return self._dial_server()
        except Unreachable:
            raise
        except Error as error:
            self._end(error)
            raise Unreachable from error

    def _tell_of_work(self) -> None:
        self._link.tell("work", self._target.has_work())
        self._loop.call_later(0.5, self._tell_of_work)

    def _hear(self, news: list[Any]) -> None:
        self.heard += 1
        self._link.tell("shown", self.heard)
        match news:
            case ["up"] if not self.is_over:
                self._on_up()
            case "said", text:
                self._on_output(text.encode("latin-1"))
            case "died", node_id:
                self._target.node_died(node_id)
            case "warning", text:
                log.warning("%s: %s", self._name, text)
            case "failed", text:
                self._end(Error(text))
            case "ended", 0, _:
                self._end(None)
            case "ended", status, _ if status < 0:
                self._end(_Lost(f"its node {describe_exit(status)}"))
            case "ended", status, output:
                self._end(Error(f"its node {describe_exit(status)}\n    {output}".rstrip()))
