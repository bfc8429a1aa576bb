"""rerun: one failed task, from a journal, in this process."""

import argparse
import contextlib
import faulthandler
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CoroutineType

from pyqs.cli.common import log
from pyqs.cli.manage.finding import AddCommand, add_key, connect, means_a_server
from pyqs.errors import Refused, UsageError
from pyqs.wire.blobs import Blob, Cargo


def add_commands(add: AddCommand) -> None:
    rerun = add("rerun", _rerun, "run one failed task again, here, with its code and arguments as they were")
    rerun.add_argument("source", nargs="?", metavar="URI_OR_JOURNAL", help="as for history")
    rerun.add_argument("number", type=int, metavar="ID", help="the task, as history lists it")
    rerun.add_argument("--pdb", action="store_true", help="open the debugger where it raises")
    add_key(rerun)


def _rerun(options: argparse.Namespace) -> int:
    from pyqs.journal.reading import load_call
    from pyqs.packing.failures import user_traceback

    if not 0 < options.number < 2**63:
        raise UsageError(f"there is no task {options.number}; `pyqs-manage history` lists the tasks")
    if not (found := _find(options.source, options.key, options.number)):
        raise UsageError(f"the journal holds no failed task {options.number}; `pyqs-manage history` lists its tasks")
    faulthandler.enable()  # the task may have failed by crashing
    with contextlib.ExitStack() as closing:
        try:
            function, args, kwargs = load_call(*found)
            closing.enter_context(_as_in_a_worker(options.number))
            result = function(*args, **kwargs)
            if isinstance(result, CoroutineType):
                import asyncio

                result = asyncio.run(result)
        except (Exception, SystemExit) as error:
            log.error("task %d failed:\n%s", options.number, user_traceback(error))
            if options.pdb:
                import pdb

                pdb.post_mortem(error.__traceback__)
            return 1
        print(repr(result))
    return 0


def _find(source: str | None, key: str | None, number: int) -> tuple[bytes, Cargo] | None:
    from pyqs.journal.reading import failed_call, find_journal

    if not means_a_server(source):
        path = find_journal(source)
        log.warning("task %d of the journal %s", number, path)
        return failed_call(path, number)
    with connect(source, key) as channel:
        try:
            found = channel.call("failed_call", number)
        except Refused:
            raise UsageError("the running server keeps no journal; name the journal of an earlier run") from None
    return found and (found[0], Cargo.of(Blob(ref, memoryview(data)) for ref, data in found[1].items()))


@contextlib.contextmanager
def _as_in_a_worker(number: int) -> Iterator[None]:
    """A server and a node of its own, for a task that uses `pyqs.current()` or sends files, which are dropped."""
    from pyqs.client.scope import Scope, set_scope
    from pyqs.files.desk import FileDesk
    from pyqs.launch.description import Node
    from pyqs.launch.fleet import Fleet
    from pyqs.launch.launcher import Target
    from pyqs.packing.worlds import Worlds
    from pyqs.server.hub import Hub
    from pyqs.wire.address import Address
    from pyqs.wire.messages import SINGLE
    from pyqs.wire.redial import Redialler

    with tempfile.TemporaryDirectory(prefix="pyqs-") as folder, contextlib.ExitStack() as closing:
        hub = Hub(Address(path=os.path.join(folder, "socket")))
        hub.on_close.append(FileDesk(hub.loop, hub.methods, hub.welcome, Path(folder, "files")).close)
        fleet = Fleet(Target(hub.address, None, hub.node_died, hub.has_work), lambda error: log.error("%s", error))
        hub.start()
        closing.callback(hub.close)
        closing.callback(fleet.stop)
        closing.callback(hub.dismiss_nodes, in_order=False)
        fleet.add(Node(processes=1))
        scope = Scope(
            host=socket.gethostname(),
            worker=("", 0),
            address=hub.address,
            key=None,
            line=Redialler(hub.address, None, 0),
            worlds=Worlds.of_this_process,
            scratch=os.path.join(folder, "task"),
            node_scratch=folder,
            task_id=lambda: number,
            task=(number, 1, SINGLE, b"", (), None, 1, None, None),
            welcome=hub.welcome,
        )
        set_scope(scope)
        closing.callback(scope.end, succeeded=False)
        yield
