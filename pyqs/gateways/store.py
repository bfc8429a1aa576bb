"""A gateway's journal: one row for each job that has not ended."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyqs.gateways.broker import Broker, Row
from pyqs.journal.database import open_database

VERSION = 1
_COLUMNS = Row._fields[:-1]


class JobStore:
    """Opening it gives the broker back its jobs."""

    def __init__(self, path: Path, broker: Broker[Any, Any], sync_each_commit: bool) -> None:
        self.path, self._broker = path, broker
        columns = (*_COLUMNS[1:], *broker.DETAILS)
        schema = f"""
            CREATE TABLE jobs (id INTEGER PRIMARY KEY, {", ".join(columns)});
            CREATE TABLE facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID
        """
        self._insert = f"INSERT OR REPLACE INTO jobs VALUES (?{', ?' * len(columns)})"
        self._db = db = open_database(path, schema, VERSION)
        db.isolation_level = None
        if not db.execute("PRAGMA auto_vacuum").fetchone()[0]:
            db.executescript("PRAGMA auto_vacuum = FULL; VACUUM;")  # the file shrinks as jobs end
        db.execute(f"PRAGMA synchronous = {'FULL' if sync_each_commit else 'NORMAL'}")
        db.execute(f"PRAGMA journal_size_limit = {4 << 20}")
        self._last_id: int = self._recall("last_id", 0)
        broker.handle_prefix = self._recall("handle_prefix", broker.handle_prefix)
        broker.restore(self._rows(), self._last_id)

    def commit(self) -> None:
        """Write all that has changed as one transaction. If that fails, the changes wait for the next."""
        broker, db = self._broker, self._db
        kept, ended = [], []
        for id, job in broker.changed.items():
            if row := broker.row(job):
                kept.append(row[:-1] + row.details)
            else:
                ended.append((id,))
        # An id must never be used twice, and the row that showed the highest may be about to go.
        last_id = broker.last_id if ended and max(ended)[0] > self._last_id else self._last_id
        try:
            db.execute("BEGIN")
            if ended:
                db.executemany("DELETE FROM jobs WHERE id = ?", ended)
            if kept:
                db.executemany(self._insert, kept)
            if last_id != self._last_id:
                db.execute("UPDATE facts SET value = ? WHERE name = 'last_id'", (last_id,))
            db.execute("COMMIT")
        except sqlite3.Error:
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
            raise
        self._last_id = last_id
        broker.changed.clear()

    def checkpoint(self) -> None:
        """Sync the commits so far, and give back the space of the jobs that have ended."""
        # A log that keeps its length syncs faster, so it is cut only when there is no work.
        self._db.execute(f"PRAGMA wal_checkpoint({'PASSIVE' if any(self._broker.jobs) else 'TRUNCATE'})")

    def close(self) -> None:
        self._db.close()

    def _recall(self, name: str, first_value: Any) -> Any:
        self._db.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", (name, first_value))
        return self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()[0]

    def _rows(self) -> Iterator[Row]:
        for selection in "burial IS NULL ORDER BY id", "burial IS NOT NULL ORDER BY burial":
            for values in self._db.execute(f"SELECT * FROM jobs WHERE {selection}"):
                yield Row._make((*values[: len(_COLUMNS)], values[len(_COLUMNS) :]))
