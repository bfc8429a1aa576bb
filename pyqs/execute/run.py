"""One run: a server, the nodes that are started for it, and their end."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Protocol

from pyqs.errors import Error
from pyqs.execute.local_server import LocalServer
from pyqs.execute.logs import STDERR, STDOUT, Logs
from pyqs.execute.options import ServerSpec
from pyqs.launch.description import Node
from pyqs.launch.fleet import Fleet
from pyqs.launch.launcher import Target
from pyqs.monitor.registry import recorded
from pyqs.node.signals import describe_exit
from pyqs.wire.address import Address

log = logging.getLogger("pyqs")

_ASK_SECONDS = 5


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
    """Other threads and signal handlers only post events; the main thread acts on them."""

    def __init__(self, server: ServerSpec | OutsideServer, nodes: dict[str, Node], logs: Logs) -> None:
        self._spec, self._nodes, self._logs = server, nodes, logs
        self._events: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._closing = contextlib.ExitStack()
        self._server: Server | None = None
        self._target: Target | None = None
        self._status: int | None = None  # overrides the server's own
        self._stopping = False
        logs.on_reader_gone = lambda: self._events.put(("stop", 1))

    def run(self, on_started: Callable[[], object] | None = None) -> int:
        """Returns the exit status. A run that is given `on_started` goes on without the terminal after that."""
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: self._events.put(("signal", number)))
        with self._closing:
            self._closing.callback(self._logs.close)
            if isinstance(self._spec, OutsideServer):
                self._start_nodes(self._spec.address, self._spec.key)
            else:
                self._start_server(self._spec, in_background=on_started is not None)
            while True:
                match self._events.get():
                    case "listening", address, key if not self._stopping:
                        self._start_nodes(address, key)
                    case ("started",) if on_started:
                        on_started()
                    case "nodes_gone", error if not self._stopping:
                        self._nodes_gone(error)
                    case "signal", number:
                        self._on_signal(number)
                    case "stop", status if not self._stopping:
                        self._stop(signal.SIGTERM, status)
                    case "ended", status:
                        return self._conclude(status)

    def _start_server(self, spec: ServerSpec, *, in_background: bool) -> None:
        output = [self._logs.inlet("server", stream) for stream in (STDOUT, STDERR)]
        server = LocalServer(spec, self._logs.folder, *output, reads_input=not in_background)
        self._server = server

        def follow() -> None:
            if address := server.wait_for_address():
                self._events.put(("listening", address, server.key))
            self._events.put(("ended", server.wait()))

        threading.Thread(target=follow, daemon=True).start()

    def _start_nodes(self, address: Address, key: str | None) -> None:
        self._closing.enter_context(recorded("execute", address.uri, key))
        outputs = {id(node): self._logs.inlet(f"node-{name}", STDERR) for name, node in self._nodes.items()}
        self._target = Target(
            address,
            key,
            node_died=lambda node_id: self._ask("node_died", node_id),
            has_work=self._has_work,
            output=lambda node: outputs.get(id(node)),
            is_ours=self._server is not None,
        )
        fleet = Fleet(self._target, lambda error: self._events.put(("nodes_gone", error)))
        self._closing.callback(fleet.stop)
        fleet.add(*self._nodes.values())
        if not self._nodes and isinstance(self._spec, ServerSpec) and "execute_node" not in self._spec.options:
            log.warning("listening; start a node with: pyqs-node %s", address.uri)

        def await_first() -> None:
            try:
                fleet.wait_for_first()
                self._events.put(("started",))
            except Error as error:
                self._events.put(("nodes_gone", error))

        threading.Thread(target=await_first, daemon=True).start()

    def _nodes_gone(self, error: Error) -> None:
        if "\n" in str(error):
            log.error("%s", error)
            self._stop(signal.SIGTERM, 1)
        elif not self._server:
            self._stop(signal.SIGTERM, 0)

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGINT:
            self._stop(signal.SIGTERM, self._status)
        else:
            self._stop(signal.SIGKILL if self._stopping else signal.SIGINT, 130)

    def _stop(self, number: int, status: int | None) -> None:
        self._stopping, self._status = True, status
        if self._server:
            self._server.signal(number)
        else:
            self._events.put(("ended", 0))

    def _conclude(self, server_status: int) -> int:
        self._target = None  # there is nobody left to ask
        if server_status < 0 and not self._stopping:
            log.error("the server %s; --resume goes on from what it had finished", describe_exit(server_status))
            return 1
        return max(server_status, 0) if self._status is None else self._status

    def _has_work(self) -> bool:
        return True

    def _ask(self, method: str, *args: object) -> Any:
        """None if the server does not answer."""
        if target := self._target:
            from pyqs.wire.channel import Channel

            with contextlib.suppress(Error), Channel(target.address, target.key, _ASK_SECONDS) as channel:
                return channel.call(method, *args)
        return None
