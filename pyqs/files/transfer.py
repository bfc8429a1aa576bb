"""Sending files from a task to the file directory."""

import os
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pyqs.client.scope import Scope, get_scope
from pyqs.errors import Error, UsageError
from pyqs.files import names, trees
from pyqs.files.delivery import DRAFT, Delivery
from pyqs.files.disk import Disk
from pyqs.files.temporary import Temporary
from pyqs.wire.messages import SINGLE

turn = threading.RLock()
"""A task may have threads, and its line to the server takes one call at a time."""

_outbox: "_Outbox | None" = None


class Transfer:
    @staticmethod
    def enqueue(path: str | os.PathLike[str], compress: bool = False, rename: str | None = None) -> str:
        """Send a file or a folder as it is now. It appears if the task succeeds, under the name returned."""
        global _outbox
        scope = get_scope("Transfer.enqueue")
        if not os.fspath(path):
            raise UsageError("cannot send an empty path; name a file or a folder")
        source = os.path.join(os.getcwd(), path)
        wanted = names.check_name(os.path.basename(os.path.abspath(source)) if rename is None else os.fspath(rename))
        entries = list(trees.survey(source, DRAFT))
        with turn:
            _outbox = _outbox or _Outbox(scope)
            return _outbox.send(entries, names.packed(wanted, os.path.isdir(source)) if compress else wanted, compress)

    @staticmethod
    def decompress(server: Any, name: str) -> Path:
        """In a hook, replace a `.gz` or `.tar.gz` in `server.file_directory` with what it holds. Returns its path."""
        from pyqs.files import archives

        return archives.unpack(Path(server.file_directory, names.check_name(name)))


class _Outbox:
    """The files of the running task."""

    def __init__(self, scope: Scope) -> None:
        self._ask = partial(scope.line.call, "ask_depot")
        self._count = 0
        self._complete: list[int] = []
        sender = _sender(scope)
        self._delivery: Delivery | _DeliveryByServer
        if storage := scope.welcome.get("storage"):
            from pyqs.files import sftp

            disk, directory = sftp.connect(*storage)
            propose, note = partial(self._ask, "propose"), partial(self._ask, "note", sender)
            serial, held = self._ask("enter", sender)
            self._delivery = Delivery(disk, directory, serial, held, propose, note)
        else:
            self._delivery = _DeliveryByServer(self._ask, sender)
        scope.on_end.append(self._end)

    def send(self, entries: list[trees.Entry], wanted: str, compress: bool) -> str:
        index = self._count = self._count + 1
        name = self._delivery.begin(index, wanted)
        if compress:
            from pyqs.files import archives

            archive = Temporary.directory() / name
            archives.pack(entries, archive)
            entries = list(trees.survey(str(archive), DRAFT))
        self._delivery.write(index, _pieces(entries))
        if compress:
            Disk().remove(entries[0].source)
        self._complete.append(index)
        return name

    def _end(self, succeeded: bool) -> None:
        global _outbox
        with turn:
            _outbox = None
            try:
                self._delivery.end(self._complete if succeeded else None)
            except Error:
                self._delivery.end(None)
                raise


class _DeliveryByServer:
    """Stands for the `Delivery` that the server keeps for this attempt."""

    def __init__(self, ask: Any, sender: tuple[int, int, str]) -> None:
        self._ask_depot, self._attempt = ask, (sender[1], ask("open", sender))

    def _ask(self, method: str, *args: Any) -> Any:
        return self._ask_depot(method, *self._attempt, *args)

    def begin(self, index: int, wanted: str) -> str:
        return str(self._ask("begin", index, wanted))

    def write(self, index: int, pieces: Iterator[trees.Piece]) -> None:
        for piece in pieces:
            self._ask("write", index, piece)
        self._ask("check", index)

    def end(self, complete: list[int] | None) -> None:
        self._ask("end", complete)


def _sender(scope: Scope) -> tuple[int, int, str]:
    """See `depot.Sender`."""
    run, task = scope.welcome["run"], scope.task
    task_id = scope.task_id() if task else -int.from_bytes(os.urandom(7))  # every worker initializes for itself
    journal_key = task[8] if task and task[2] == SINGLE else None
    return run, task_id, journal_key.hex() if journal_key else ""


def _pieces(entries: list[trees.Entry]) -> Iterator[trees.Piece]:
    cursor: trees.Cursor | None = (0, 0)
    while cursor:
        piece, cursor = trees.read_piece(entries, cursor)
        yield piece
