"""Opening a journal's SQLite file: exclusively, with a format version, and never over a damaged one."""

import os
import sqlite3
from pathlib import Path

from pyqs.errors import Error, UsageError

_APPLICATION_ID = int.from_bytes(b"pyqs")


class JournalBusy(UsageError):
    """Another process has the journal open."""


def open_database(path: Path, schema: str, version: int) -> sqlite3.Connection:
    """A connection that any one thread at a time may use. A commit survives a killed process.

    `PRAGMA synchronous = FULL` makes it survive a power cut too.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():  # closing any descriptor of an open journal would drop this process's locks
            path.touch(mode=0o600)
        database = sqlite3.connect(path, timeout=0, check_same_thread=False)
    except (OSError, sqlite3.Error) as error:
        raise UsageError(f"cannot open the journal {path}: {getattr(error, 'strerror', error)}") from None
    try:
        # Exclusive locking needs no shared memory, so it also works in a home directory on NFS.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        _check_format(database, path, version)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        is_new = not database.execute("PRAGMA user_version").fetchone()[0]
        setup = f"{schema}; PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {version};"
        database.executescript(f"BEGIN EXCLUSIVE; {setup if is_new else ''} COMMIT")
    except sqlite3.Error as error:
        database.close()
        raise explain(error, path) from None
    except Error:
        database.close()
        raise
    return database


def explain(error: sqlite3.Error, path: os.PathLike[str]) -> Error:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        return JournalBusy(f"the journal {path} is in use by another server; stop that one, or use another journal")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return damaged(path, error)
    return Error(f"cannot write the journal {path}: {error}; if the disk is full, make room and resume")


def damaged(path: os.PathLike[str], sign: object) -> UsageError:
    return UsageError(f"the journal {path} is damaged ({sign}) and is left as it is; move it away to start afresh")


def _check_format(database: sqlite3.Connection, path: Path, version: int) -> None:
    found, application = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("user_version", "application_id")
    )
    if application != _APPLICATION_ID and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise UsageError(f"{path} is not a pyqs journal and is left as it is; choose another place")
    if found > version:
        raise UsageError(f"the journal {path} has format {found}, from a later pyqs; upgrade pyqs to read it")
