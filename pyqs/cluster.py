"""`Cluster`: a server in this process, the nodes that it starts, and a client."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pyqs.client.client import Client
from pyqs.client.console import Console
from pyqs.client.executor import Executor
from pyqs.errors import UsageError
from pyqs.files.desk import FileDesk
from pyqs.launch.description import Node
from pyqs.launch.fleet import Fleet
from pyqs.launch.launcher import Target
from pyqs.monitor.attach import watch_cluster
from pyqs.packing import worlds
from pyqs.packing.user_code import user_code
from pyqs.server.hub import GRACE, Hub
from pyqs.wire.address import Address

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
        nodes = _nodes(max_workers if processes is None else processes, hosts)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if worlds.importing:
            raise UsageError(
                "a module that a task needs starts a Cluster when it is imported; "
                "start it inside a function, or move the task's function to another module"
            )
        folder = tempfile.mkdtemp(prefix="pyqs-")
        hub = self._hub = Hub(Address(path=os.path.join(folder, "socket")), grace=grace)
        client = Client(hub.link(), "Cluster", console=Console(label_output))
        super().__init__(client)
        self.uri = hub.address.uri
        target = Target(hub.address, None, hub.node_died, hub.has_work, leftovers=[folder])
        fleet = self._fleet = Fleet(target, lambda error: client.post("lost", error))
        client.on_close = lambda in_order: _close(hub, fleet, folder, in_order)
        hub.start()
        try:
            if initializer:
                data, cargo, _ = client.packer.pack_call(initializer, tuple(initargs), None)
                client.link.tell("add_chores", "initialize", [(data, cargo.refs)], cargo=cargo)
            files = FileDesk(hub.loop, hub.methods, hub.welcome, Path(file_directory) if file_directory else None)
            hub.on_close.append(files.close)
            self.file_directory = files.directory
            self.dashboard_url = watch_cluster(hub, dashboard)
            if journal is not None:
                _keep_journal(hub, client, Path(journal))
            fleet.add(*nodes)
            user_code.version()  # reads the user's modules now, before they can be edited
            fleet.wait_for_first()
        except BaseException:
            client.abort()
            raise
        self._shut_down_when_forgotten()

    def add(self, node: str | Node) -> None:
        """Start one more node."""
        self._client.check_open()
        self._fleet.add(*_nodes(0, node))


def _nodes(processes: int | None, hosts: Iterable[str | Node] | str | Node) -> list[Node]:
    listed = [hosts] if isinstance(hosts, str | Node) else hosts
    nodes = [host if isinstance(host, Node) else Node(ssh=host) for host in listed]
    if processes is not None and (processes < 0 or (processes == 0 and not nodes)):
        raise ValueError(f"processes must be at least {0 if nodes else 1}, not {processes}")
    return [Node(processes=processes), *nodes] if processes or not nodes else nodes


def _keep_journal(hub: Hub, client: Client, folder: Path) -> None:
    from pyqs.journal.keys import KeyMaker
    from pyqs.journal.tasks import SUFFIX, TaskJournal
    from pyqs.server.journal_desk import JournalDesk

    journal = TaskJournal(folder.absolute() / f"cluster{SUFFIX}")
    try:
        journal.load()
        desk = hub.loop.call(JournalDesk, hub, journal, lambda error: log.error("%s; going on without it", error))
    except BaseException:
        journal.close()
        raise
    hub.on_close.append(desk.close)
    client.make_key = KeyMaker(with_code=True).of_call


def _close(hub: Hub, fleet: Fleet, folder: str, in_order: bool) -> None:
    hub.dismiss_nodes(in_order=in_order)
    fleet.stop()
    hub.close()
    shutil.rmtree(folder, ignore_errors=True)
