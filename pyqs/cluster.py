"""`Cluster`: a server in this process, the nodes that it starts, and a client.

Start-up time is mostly imports, here and in the local node. So this module imports little until that node
has been started, and the two then import side by side.
"""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from pyqs.client.executor import Executor
from pyqs.config import GRACE
from pyqs.errors import UsageError
from pyqs.launch.description import Node
from pyqs.launch.fleet import Fleet
from pyqs.launch.launcher import Target
from pyqs.wire.address import Address

if TYPE_CHECKING:
    from pyqs.client.client import Client
    from pyqs.journal.keys import KeyMaker
    from pyqs.server.hub import Hub

log = logging.getLogger("pyqs")


class Cluster(Executor):
    """A `concurrent.futures.Executor` on local processes, SSH hosts and Slurm jobs.

    `processes` counts local workers: by default every usable core, or none if `hosts` are given.
    `journal` is a folder in which results are kept, so that a later run does not compute them again.
    `grace` is for how many seconds a node that is cut off keeps its tasks.
    """

    def __init__(
        self,
        processes: int | None = None,
        *,
        hosts: Iterable[str | Node] | str | Node = (),
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        journal: str | os.PathLike[str] | None = None,
        dashboard: bool | int = False,
        file_directory: str | os.PathLike[str] | None = None,
        grace: float = GRACE,
        label_output: bool = True,
        max_workers: int | None = None,  # `ProcessPoolExecutor`'s name for `processes`
    ) -> None:
        local, others = _nodes(max_workers if processes is None else processes, hosts)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not grace > 0:
            raise UsageError(f"grace must be a positive number of seconds, not {grace!r}")
        if getattr(sys.modules.get("pyqs.packing.worlds"), "importing", 0):
            raise UsageError(
                "a module that a task needs starts a Cluster when it is imported; "
                "start it inside a function, or move the task's function to another module"
            )
        parts = self._parts = _Parts()
        try:
            parts.fleet.add(*local)
            hub, client = parts.serve(grace, label_output)
        except BaseException:
            parts.close(in_order=False)
            raise
        super().__init__(client)
        self.uri = hub.address.uri
        try:
            keys = None if journal is None else _keep_journal(hub, client, journal)
            if initializer:
                call = initializer, tuple(initargs), None
                data, cargo, _ = client.packer.pack_call(*call)
                client.link.tell("add_chores", "initialize", [(data, cargo.refs)], cargo=cargo)
                if keys:
                    keys.add_initialization(*call, cargo.refs[0])
            self.file_directory, self.dashboard_url = _offer_files_and_status(hub, file_directory, dashboard)
            hub.listen()
            parts.fleet.add(*others)
            parts.fleet.wait_for_first()
        except BaseException:
            client.abort()
            raise
        self._shut_down_when_forgotten()

    def add(self, node: str | Node) -> None:
        """Start one more node."""
        self._client.check_open()
        self._parts.fleet.add(*_nodes(0, node)[1])


class _Parts:
    """What a cluster has started. None of it refers to the `Cluster`, which can therefore be collected."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="pyqs-")
        self._address = Address(path=os.path.join(self._folder, "socket"))
        self._serving: Future[tuple[Hub, Client]] = Future()
        target = Target(
            self._address,
            None,
            node_died=lambda node_id: self._when_serving(lambda hub, _: hub.node_died(node_id)),
            has_work=lambda: self._serving.result()[0].has_work(),
            leftovers=[self._folder],
        )
        self.fleet = Fleet(target, lambda error: self._when_serving(lambda _, client: client.post("lost", error)))

    def serve(self, grace: float, label_output: bool) -> "tuple[Hub, Client]":
        from pyqs.client.client import Client
        from pyqs.client.console import Console
        from pyqs.packing.user_code import user_code
        from pyqs.server.hub import Hub

        user_code.version()  # reads the user's modules now, before they can be edited
        hub = Hub(self._address, grace=grace)
        client = Client(hub.link(), console=Console(label_output))
        client.on_close = self.close
        hub.start(listening=False)
        self._serving.set_result((hub, client))
        return hub, client

    def close(self, in_order: bool) -> None:
        hub = self._serving.result()[0] if self._serving.done() else None
        if hub:
            hub.dismiss_nodes(in_order=in_order)
        self.fleet.stop()
        if hub:
            hub.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _when_serving(self, action: "Callable[[Hub, Client], object]") -> None:
        self._serving.add_done_callback(lambda serving: action(*serving.result()))


def _nodes(processes: int | None, hosts: Iterable[str | Node] | str | Node) -> tuple[list[Node], list[Node]]:
    """The node for `processes`, if there is to be one, and those for `hosts`."""
    listed = [hosts] if isinstance(hosts, str | Node) else hosts
    nodes = [host if isinstance(host, Node) else Node(ssh=host) for host in listed]
    if processes is not None and (processes < 0 or (processes == 0 and not nodes)):
        raise ValueError(f"processes must be at least {0 if nodes else 1}, not {processes}")
    return [Node(processes=processes)] if processes or not nodes else [], nodes


def _offer_files_and_status(
    hub: "Hub", file_directory: str | os.PathLike[str] | None, dashboard: bool | int
) -> tuple[Any, str | None]:
    from pathlib import Path

    from pyqs.files.desk import FileDesk
    from pyqs.monitor.attach import watch_cluster

    files = FileDesk(hub.loop, hub.methods, hub.welcome, Path(file_directory) if file_directory else None)
    hub.before_delivery.append(files.tasks_ended)
    hub.on_close.append(files.close)
    return files.directory, watch_cluster(hub, dashboard)


def _keep_journal(hub: "Hub", client: "Client", folder: str | os.PathLike[str]) -> "KeyMaker":
    from pathlib import Path

    from pyqs.journal.keys import KeyMaker
    from pyqs.journal.tasks import SUFFIX, TaskJournal
    from pyqs.server.journal_desk import JournalDesk

    journal = TaskJournal(Path(folder).absolute() / f"cluster{SUFFIX}")
    try:
        journal.load()
        desk = hub.loop.call(JournalDesk, hub, journal, lambda error: log.error("%s; going on without it", error))
    except BaseException:
        journal.close()
        raise
    hub.on_close.append(desk.close)
    keys = KeyMaker(with_code=True)
    client.make_key = keys.of_call
    return keys
