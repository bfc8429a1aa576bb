"""The journal of one run's tasks: each outcome, and all that it takes to run a failed task again."""

import hashlib
import json
import os
import sqlite3
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pyqs.journal.database import damaged, explain, open_database
from pyqs.wire import blobs
from pyqs.wire.blobs import NO_CARGO, Blob, Cargo

FORMAT = 1
SUFFIX = ".journal"

_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE code (path BLOB PRIMARY KEY, digest BLOB);
CREATE TABLE blobs (id TEXT, part INTEGER, data BLOB, crc INTEGER, PRIMARY KEY (id, part));
CREATE TABLE outcomes (
    run INTEGER, number INTEGER, key BLOB, state TEXT, data BLOB, refs TEXT, crc INTEGER,
    note BLOB, host TEXT, added REAL, started REAL, ended REAL, details TEXT
)"""
_BLOB_PART = 64 * 1024 * 1024  # SQLite holds at most 1 GB in a value


class Row(NamedTuple):
    run: int
    number: int
    key: bytes | None
    state: str  # "done", "failed" or "cancelled"
    data: bytes  # the result's parcel; for a failed task, the call's
    cargo: Cargo
    note: str | None = None
    host: str = ""
    added: float = 0
    started: float = 0
    ended: float = 0
    details: dict[str, Any] | None = None  # "events", "error" and "traceback"


class TaskJournal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = open_database(path, _SCHEMA, FORMAT)
        self._results: dict[bytes, int | deque[int]] = {}  # by key, the rows that no task has claimed yet
        self._failures: dict[bytes, int] = {}
        self._replaced: dict[tuple[int, int], int] = {}  # by run and number, a failure that a new outcome replaces
        self._noted_files: set[str] = set()

    def close(self) -> None:
        self._database.close()

    def fact(self, name: str) -> str | None:
        with self._transaction() as database:
            found = database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return found[0] if found else None

    def set_fact(self, name: str, value: str | None) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", [name, value])

    def lineage(self) -> str:
        """Names this journal to nodes, which may outlive a server and meet the one that resumes it."""
        if not self.fact("lineage"):
            self.set_fact("lineage", os.urandom(8).hex())
        return self.fact("lineage") or ""

    def is_empty(self) -> bool:
        with self._transaction() as database:
            return not database.execute("SELECT 1 FROM outcomes LIMIT 1").fetchone()

    def sync_every_commit(self) -> None:
        self._database.execute("PRAGMA synchronous = FULL")

    def sync(self) -> None:
        with self._transaction() as database:
            database.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def note_code(self, files: dict[str, bytes]) -> None:
        if new := files.keys() - self._noted_files:
            self._noted_files |= new
            digests = [(os.fsencode(path), _code_digest(files[path])) for path in new]
            with self._transaction() as database:
                database.executemany("REPLACE INTO code VALUES (?, ?)", digests)

    def changed_code(self) -> list[str]:
        with self._transaction() as database:
            noted = [(Path(os.fsdecode(path)), digest) for path, digest in database.execute("SELECT * FROM code")]
        return [str(path) for path, digest in noted if not path.is_file() or _code_digest(path.read_bytes()) != digest]

    def write(self, rows: list[Row]) -> None:
        with self._transaction() as database:
            for blob in {blob for row in rows for blob in row.cargo.blobs}:
                self._store(blob)
            database.executemany("INSERT INTO outcomes VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", map(_columns, rows))
            self._replace_failures(rows)

    def load(self) -> int:
        """Check and index what earlier runs have left, for `recall`. Returns how many results there are."""
        count = 0
        with self._transaction() as database:
            query = "SELECT rowid, key, state, data, crc FROM outcomes WHERE key IS NOT NULL"
            for rowid, key, state, data, crc in database.execute(query):
                if not isinstance(key, bytes) or not isinstance(data, bytes) or _crc(key, data) != crc:
                    raise damaged(self.path, "a record does not match its checksum")
                if state == "done":
                    self._index(key, rowid)
                    count += 1
                else:
                    self._failures[key] = rowid
        return count

    @property
    def has_more_to_recall(self) -> bool:
        return bool(self._results or self._failures)

    def recall(self, run: int, tasks: Iterable[tuple[int, bytes | None]]) -> list[tuple[bytes, Cargo] | None]:
        """For each (number, key) a result, if there is one left. Identical calls each get one of their own."""
        found: list[tuple[bytes, Cargo] | None] = []
        with self._transaction():
            for number, key in tasks:
                rows = self._results.pop(key, None) if key else None
                if key and isinstance(rows, deque):
                    if len(rows) > 1:
                        self._results[key] = rows
                    rows = rows.popleft()  # the oldest is the one that hooks have seen
                found.append(self._payload(rows) if isinstance(rows, int) else None)
                if rows is None and key and key in self._failures:
                    self._replaced[run, number] = self._failures.pop(key)
        return found

    def adopt(self, rows: list[Row]) -> None:
        """Add results that a worker made for an earlier run, unless that run had written them down."""
        with self._transaction() as database:
            query = "SELECT number FROM outcomes WHERE run = ? AND number >= ? AND state = 'done'"
            known = {number for (number,) in database.execute(query, [rows[0].run, min(row.number for row in rows)])}
            (last,) = database.execute("SELECT coalesce(max(rowid), 0) FROM outcomes").fetchone()
        rows = [row for row in rows if row.number not in known]
        self.write(rows)
        for rowid, row in enumerate(rows, last + 1):
            self._index(row.key or b"", rowid)

    def history(self, after: int, limit: int) -> tuple[list[dict[str, Any]], int]:
        """Up to `limit` outcomes that follow the row `after`, and the last row among them."""
        names = "id", "state", "host", "added", "started", "ended"
        query = "SELECT rowid, note, details, number, state, host, added, started, ended FROM outcomes"
        with self._transaction() as database:
            rows = database.execute(f"{query} WHERE rowid > ? LIMIT ?", [after, limit]).fetchall()
        return [
            dict(zip(names, columns, strict=True))
            | {"note": note and note.decode(), "events": [], "error": None, "traceback": None}
            | json.loads(details or "{}")
            for _, note, details, *columns in rows
        ], rows[-1][0] if rows else after

    def failed_call(self, number: int) -> tuple[bytes, Cargo] | None:
        with self._transaction() as database:
            query = "SELECT max(rowid) FROM outcomes WHERE number = ? AND state = 'failed'"
            (rowid,) = database.execute(query, [number]).fetchone()
            return self._payload(rowid) if rowid else None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            raise explain(error, self.path) from None

    def _replace_failures(self, written: list[Row]) -> None:
        """A failure stands until its task has been run again, after a resume or a retry."""
        if self._replaced:
            earlier = filter(None, (self._replaced.pop((row.run, row.number), None) for row in written))
            self._database.executemany("DELETE FROM outcomes WHERE rowid = ?", zip(earlier))
        (last,) = self._database.execute("SELECT max(rowid) FROM outcomes").fetchone()
        for rowid, row in enumerate(written, (last or 0) - len(written) + 1):
            if row.state == "failed":
                self._replaced[row.run, row.number] = rowid

    def _index(self, key: bytes, rowid: int) -> None:
        earlier = self._results.setdefault(key, rowid)
        if isinstance(earlier, deque):
            earlier.append(rowid)
        elif earlier != rowid:
            self._results[key] = deque([earlier, rowid])

    def _store(self, blob: Blob) -> None:
        if not self._database.execute("SELECT 1 FROM blobs WHERE id = ?", [blob.id]).fetchone():
            for part, start in enumerate(range(0, len(blob.view), _BLOB_PART)):
                data = blob.view[start : start + _BLOB_PART]
                self._database.execute("INSERT INTO blobs VALUES (?,?,?,?)", [blob.id, part, data, zlib.crc32(data)])

    def _payload(self, rowid: int) -> tuple[bytes, Cargo] | None:
        data, refs = self._database.execute("SELECT data, refs FROM outcomes WHERE rowid = ?", [rowid]).fetchone()
        if not refs:
            return data, NO_CARGO
        found = [blobs.known.get(ref) or self._load_blob(ref) for ref in refs.split()]
        return (data, Cargo.of(filter(None, found))) if all(found) else None

    def _load_blob(self, blob_id: str) -> Blob | None:
        whole = bytearray()
        for data, crc in self._database.execute("SELECT data, crc FROM blobs WHERE id = ? ORDER BY part", [blob_id]):
            if zlib.crc32(data) != crc:
                return None
            whole += data
        return Blob(blob_id, memoryview(whole)) if whole else None


def _columns(row: Row) -> tuple[Any, ...]:
    run, number, key, state, data, cargo, note, host, added, started, ended, details = row
    refs, crc = " ".join(cargo.refs), _crc(key or b"", data)
    text = note and note.encode(errors="replace")  # a file's name may hold what SQLite's text cannot
    return run, number, key, state, data, refs, crc, text, host, added, started, ended, details and json.dumps(details)


def _crc(key: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key))


def _code_digest(source: bytes) -> bytes:
    """The same for a file that has only been saved with other line endings or a BOM."""
    return hashlib.sha256(source.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")).digest()
