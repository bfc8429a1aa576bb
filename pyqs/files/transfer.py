"""Sending files from a task to the file directory."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from pyqs.client.scope import Scope, get_scope
from pyqs.errors import Error, UsageError, kind_of
from pyqs.files import lanes, names, trees
from pyqs.files.delivery import DRAFT, Delivery
from pyqs.files.disk import Disk
from pyqs.files.temporary import Temporary
from pyqs.wire.messages import SINGLE

_outbox: "_Outbox | None" = None


class Transfer:
    @staticmethod
    def enqueue(path: str | os.PathLike[str], compress: bool = False, rename: str | None = None) -> str:
        """Send a file or a folder as it is now. It appears if the task succeeds, under the name returned."""
        global _outbox
        scope = get_scope("Transfer.enqueue")
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"Transfer.enqueue takes one path, not {kind_of(path)}; call it for each")
        if not os.fspath(path):
            raise UsageError("cannot send an empty path; name a file or a folder")
        source = os.path.join(os.getcwd(), path)
        wanted = names.check_name(os.path.basename(os.path.abspath(source)) if rename is None else os.fspath(rename))
        entries = list(trees.survey(source, DRAFT))
        with lanes.turn:
            _outbox = _outbox or _Outbox(scope)
            return _outbox.send(entries, names.packed(wanted, os.path.isdir(source)) if compress else wanted, compress)

    @staticmethod
    def decompress(server: Any, name: str) -> Path:
        """In a hook, replace a `.gz` or `.tar.gz` in `server.file_directory` with what it holds. Returns its path."""
        from pyqs.files import archives

        if not hasattr(server, "file_directory"):
            raise UsageError(f"Transfer.decompress takes the hook's server or a Cluster, not {kind_of(server)}")
        return archives.unpack(Path(server.file_directory, names.check_name(name)))


class _Outbox:
    """The files of the running task."""

    def __init__(self, scope: Scope) -> None:
        ask = lanes.asker(scope)
        self._count = 0
        self._complete: list[int] = []
        sender = _sender(scope)
        self._delivery: Delivery | _DeliveryByServer
        if storage := scope.welcome.get("storage"):
            from pyqs.files import sftp

            disk, directory = sftp.connect(*storage)
            propose, note = partial(ask, "propose"), partial(ask, "note", sender)
            serial, held = ask("enter", sender)
            self._delivery = Delivery(disk, directory, serial, held, propose, note)
        else:
            self._delivery = _DeliveryByServer(scope, sender)
        scope.on_end.append(self._end)

    def send(self, entries: list[trees.Entry], wanted: str, compress: bool) -> str:
        index = self._count = self._count + 1
        name = self._delivery.begin(index, wanted)
        if compress:
            from pyqs.files import archives

            archive = Temporary.directory() / name
            archives.pack(entries, archive)
            entries = list(trees.survey(str(archive), DRAFT))
        self._delivery.send(index, entries)
        if compress:
            Disk().remove(entries[0].source)
        self._complete.append(index)
        return name

    def _end(self, succeeded: bool) -> None:
        global _outbox
        with lanes.turn:
            _outbox = None
            try:
                self._delivery.end(self._complete if succeeded else None)
            except Error:
                self._delivery.end(None)
                raise


class _DeliveryByServer:
    """Stands for the `Delivery` that the server keeps for this attempt."""

    def __init__(self, scope: Scope, sender: tuple[int, int, str]) -> None:
        self._scope, self._ask = scope, lanes.asker(scope)
        self._attempt = sender[1], self._ask("open", sender)

    def begin(self, index: int, wanted: str) -> str:
        return str(self._ask("begin", *self._attempt, index, wanted))

    def send(self, index: int, entries: list[trees.Entry]) -> None:
        def send_piece(ask: lanes.Ask, cursor: trees.Cursor) -> None:
            ask("write", *self._attempt, index, trees.read_piece(entries, cursor))

        lanes.move(self._scope, trees.plan(entries), send_piece)

    def end(self, complete: list[int] | None) -> None:
        self._ask("end", *self._attempt, complete)


def _sender(scope: Scope) -> tuple[int, int, str]:
    """See `depot.Sender`."""
    run, task = scope.welcome["run"], scope.task
    task_id = scope.task_id() if task else -int.from_bytes(os.urandom(7))  # every worker initializes for itself
    journal_key = task[8] if task and task[2] == SINGLE else None
    return run, task_id, journal_key.hex() if journal_key else ""
