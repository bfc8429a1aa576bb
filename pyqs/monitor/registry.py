"""Records of the user's running servers, nodes and `pyqs-execute` runs, so that `pyqs-manage` can find them.

A process holds a lock on its record. The lock ends with the process however that ends, so a process id that has
been given to another program is never taken for ours. Each host has its own folder, as homes are often shared.
"""

import contextlib
import fcntl
import itertools
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

from pyqs import config

log = logging.getLogger("pyqs")

Kind = Literal["server", "cluster", "node", "execute"]

_FORMAT = 1
_serial_numbers = itertools.count(1)


class Record(NamedTuple):
    kind: Kind
    pid: int
    uri: str  # of the server, as it is dialled from this host; empty if there is none
    key: str | None  # the path of that server's key, unless it is the user's own
    command: list[str]
    directory: str
    started: float
    running: bool = True

    @property
    def place(self) -> str:
        """The server's port or socket: what two records of one server share, however they name its host."""
        return self.uri.rpartition(":")[2]


@contextlib.contextmanager
def recorded(kind: Kind, uri: str = "", key: str | None = None) -> Iterator[None]:
    """Keep a record of this process while the block runs. Enter it after any fork, and expect SIGTERM for "stop"."""
    pid = os.getpid()
    with contextlib.ExitStack() as stack:
        try:
            command = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
            record = Record(kind, pid, uri, key, command, os.getcwd(), time.time())
            path = _folder() / f"{pid}-{next(_serial_numbers)}.json"
            draft = path.with_suffix(".draft")
            file = stack.enter_context(draft.open("w"))
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike `flock`, this is not inherited by a fork
            json.dump({"format": _FORMAT, "record": record._asdict()}, file)
            file.flush()
            draft.replace(path)
            stack.callback(_remove_own, path, pid)
        except OSError as error:  # a full or read-only home must not cost the run
            log.info("pyqs-manage will need this run's URI, since no record of it can be kept: %s", error)
        yield


def records() -> list[Record]:
    """This host's records, oldest first."""
    return sorted(filter(None, map(_read, _folder().glob("*.json"))), key=lambda record: record.started)


def clear() -> int:
    """Remove the records of processes that have gone. Returns how many.

    Only the lock tells, since a live process of another version may keep a record that we cannot read.
    """
    stale = [path for path in _folder().glob("*.json") if _is_abandoned(path)]
    for path in stale:
        path.unlink(missing_ok=True)
    return len(stale)


def _remove_own(path: Path, pid: int) -> None:
    if os.getpid() == pid:  # and not a fork of it
        with contextlib.suppress(OSError):
            path.unlink()


def _folder() -> Path:
    return config.directory("state", "processes", socket.gethostname())


def _read(path: Path) -> Record | None:
    """Not for the process that keeps the record: closing the file would end its lock."""
    try:
        with path.open() as file:
            stored = json.load(file)
            if stored["format"] != _FORMAT:
                return None
            return Record(**stored["record"])._replace(running=_is_locked(file))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_abandoned(path: Path) -> bool:
    try:
        with path.open() as file:
            return not _is_locked(file)
    except OSError:
        return False


def _is_locked(file: TextIO) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False
