"""One run: a server, the nodes that are started for it, and their end."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, Protocol

from pyqs.errors import Error
from pyqs.execute.local_server import LocalServer
from pyqs.execute.logs import STDERR, STDOUT, Logs
from pyqs.execute.options import ServerSpec, resolved
from pyqs.execute.watching import Watcher
from pyqs.launch.description import Node
from pyqs.launch.fleet import Fleet
from pyqs.launch.launcher import Target
from pyqs.monitor.registry import recorded
from pyqs.node.signals import describe_exit
from pyqs.wire.address import Address

log = logging.getLogger("pyqs")


class Server(Protocol):
    key: str | None

    def wait_for_address(self) -> Address | None:
        """Where it is dialled from here, or None if it ends without having listened."""

    def wait(self) -> int:
        """Its exit status, negative for a signal."""

    def signal(self, number: int) -> None: ...


@dataclass
class OutsideServer:
    """One that somebody else starts and stops."""

    address: Address
    key: str | None


class Run:
    """Other threads and signal handlers only post events; the main thread acts on them.

    A run that is given `leave_terminal` calls it once its first node is up.
    """

    def __init__(
        self,
        server: ServerSpec | OutsideServer,
        nodes: dict[str, Node],
        logs: Logs,
        leave_terminal: Callable[[], object] | None = None,
    ) -> None:
        self._spec, self._nodes, self._logs, self._leave_terminal = server, nodes, logs, leave_terminal
        self._options = server.options if isinstance(server, ServerSpec) else {}
        # Anywhere but on a terminal, the server's own lines of progress do well.
        self._draws_bar = sys.stderr.isatty() and not (leave_terminal or self._options.get("no_progress"))
        self._events: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._closing = contextlib.ExitStack()
        self._bar = contextlib.ExitStack()
        self._server: Server | None = None
        self._watcher: Watcher | None = None
        self._status: int | None = None  # overrides the server's own
        self._stopping = False
        logs.on_reader_gone = lambda: self._events.put(("stop", 1, None))

    def run(self) -> int:
        """Returns the exit status."""
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: self._events.put(("signal", number)))
        with self._bar, contextlib.closing(self._logs), self._closing:
            if isinstance(self._spec, OutsideServer):
                self._start_nodes(self._spec.address, self._spec.key)
            else:
                self._start_server(self._spec)
            server_status = self._heed_events()
            if self._watcher:
                self._watcher.server_has_ended = True
        if server_status < 0 and not self._stopping:
            raise Error(f"the server {describe_exit(server_status)}; --resume goes on from what it had finished")
        if self._status is not None:
            return self._status
        if server_status < 0:  # it was stopped too early to say this itself
            log.error("the run was stopped before it had finished")
            return 128 + signal.SIGTERM
        return server_status

    def _heed_events(self) -> int:
        while True:
            match self._events.get():
                case "listening", address, key if not self._stopping:
                    self._start_nodes(address, key)
                case ("node_is_up",) if self._leave_terminal:
                    self._leave_terminal()
                case "signal", signal.SIGINT:
                    self._stop(signal.SIGKILL if self._stopping else signal.SIGINT, 130)
                case "signal", _:
                    self._stop(signal.SIGTERM, self._status)
                case "stop", status, reason if not self._stopping:
                    if reason:
                        log.error("%s", reason)
                    self._stop(signal.SIGTERM, status)
                case "failed", error:
                    raise error
                case "ended", status:
                    return int(status)

    def _stop(self, number: int, status: int | None) -> None:
        self._stopping, self._status = True, status
        if self._server:
            self._server.signal(number)
        else:
            self._events.put(("ended", 0))

    def _start_server(self, spec: ServerSpec) -> None:
        if self._draws_bar:
            spec = replace(spec, options=spec.options | {"no_progress": True})
        stdout, stderr = (self._logs.inlet("server", stream) for stream in (STDOUT, STDERR))
        server: Server
        if spec.place.ssh:
            from pyqs.execute.remote_server import RemoteServer

            server = RemoteServer(spec, stdout, stderr)
        else:
            server = LocalServer(spec, self._logs.folder, stdout, stderr, reads_input=not self._leave_terminal)
        self._server = server

        def follow() -> None:
            try:
                if address := server.wait_for_address():
                    self._events.put(("listening", address, server.key))
                self._events.put(("ended", server.wait()))
            except Exception as error:
                self._events.put(("failed", error))

        threading.Thread(target=follow, daemon=True).start()

    def _start_nodes(self, address: Address, key: str | None) -> None:
        watcher = self._watcher = Watcher(address, key)
        self._closing.enter_context(recorded("execute", address.uri, key))
        names = {id(node): name for name, node in self._nodes.items()}  # two nodes may be equal

        def output(node: Node) -> int:
            """A remote node's is not shown: it has the greetings of logins, and an error quotes what matters."""
            name = f"node-{names[id(node)]}"
            return self._logs.inlet(name, STDERR) if node.is_local else self._logs.file(name)

        target = Target(
            address,
            key,
            watcher.node_died,
            lambda: watcher.has_work,
            output=output,
            name_of=lambda node: names[id(node)],
            is_ours=self._server is not None,
        )
        if any(resolved(node).slurm is not None for node in self._nodes.values()):  # only jobs are renewed for work
            watcher.keep_has_work_fresh()
        all_lost: SimpleQueue[Error] = SimpleQueue()
        fleet = Fleet(target, all_lost.put)
        self._closing.callback(fleet.stop)
        fleet.add(*self._nodes.values())
        if not self._nodes and "execute_node" not in self._options:
            log.warning("listening; start a node with: pyqs-node %s", address.uri)
        if self._draws_bar and self._server:
            self._bar.enter_context(watcher.progress())
        threading.Thread(target=self._follow_nodes, args=[fleet, all_lost, watcher], daemon=True).start()

    def _follow_nodes(self, fleet: Fleet, all_lost: SimpleQueue[Error], watcher: Watcher) -> None:
        try:
            fleet.wait_for_first()
            self._events.put(("node_is_up",))
            loss = all_lost.get()
        except Error as error:
            loss = error
        reasons = str(loss).partition("\n")[2].strip()  # none, if they all left in good order
        if not self._server:
            self._events.put(("stop", 1, loss) if reasons else ("stop", 0, None))
            return
        if reasons and watcher.has_nodes():
            log.warning("the run goes on with the server's other nodes, but without\n  %s", reasons)
        if watcher.wait_until_stranded(serving=bool(self._options.get("serve"))):
            self._events.put(("stop", 1, loss))
