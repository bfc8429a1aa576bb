"""Files and folders as a stream of pieces of bounded size, in either direction.

Links are followed where they are read, so only plain files and folders ever arrive.
"""

import contextlib
import hashlib
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyqs.errors import Error, UsageError

PIECE_BYTES = 1024 * 1024
_PART_BYTES = 1024  # what a part counts for beside its data, so that empty files fill a piece too


class Entry(NamedTuple):
    source: str
    path: str  # where it goes, relative to the place that it is written to
    mode: int
    size: int
    modified: int


Part = tuple[str, int, int, bytes]
"""(path, mode, offset, data): a folder, or a stretch of a file."""

Piece = tuple[list[Part], int]
"""Some parts, and their checksum."""

Cursor = tuple[int, int]
"""(entry, offset)."""


def survey(source: str, path: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[Entry]:
    """A file, or a folder and then all that is in it."""
    try:
        facts = os.stat(source)
        names = sorted(os.listdir(source)) if stat.S_ISDIR(facts.st_mode) else None
    except OSError as error:
        raise UsageError(f"cannot send {source}: {error.strerror}") from None
    if names is None and not stat.S_ISREG(facts.st_mode):
        raise UsageError(f"cannot send {source}: it is neither a file nor a folder")
    if (identity := (facts.st_dev, facts.st_ino)) in above:
        raise UsageError(f"cannot send {source}: it is a link to a folder that holds it")
    yield Entry(source, path, facts.st_mode, *((facts.st_size, facts.st_mtime_ns) if names is None else (0, 0)))
    for name in names or ():
        yield from survey(os.path.join(source, name), f"{path}/{name}", (*above, identity))


def fingerprint(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def plan(entries: Sequence[Entry]) -> list[Cursor]:
    """Where each piece starts."""
    cursors, cursor = [], (0, 0)
    while cursor[0] < len(entries):
        cursors.append(cursor)
        cursor = _extent(entries, cursor)[1]
    return cursors


def read_piece(entries: Sequence[Entry], cursor: Cursor) -> Piece:
    parts = [
        (entry.path, entry.mode, offset, b"" if stat.S_ISDIR(entry.mode) else _read(entry, offset, size))
        for entry, offset, size in _extent(entries, cursor)[0]
    ]
    return parts, _checksum(parts)


def _extent(entries: Sequence[Entry], cursor: Cursor) -> tuple[list[tuple[Entry, int, int]], Cursor]:
    """The (entry, offset, size) of each part of a piece, and where the next piece starts."""
    index, offset = cursor
    stretches, room = [], PIECE_BYTES
    while index < len(entries) and room > 0:
        size = min(room, entries[index].size - offset)
        stretches.append((entries[index], offset, size))
        room -= size + _PART_BYTES
        offset += size
        if offset == entries[index].size:
            index, offset = index + 1, 0
    return stretches, (index, offset)


def _read(entry: Entry, offset: int, size: int) -> bytes:
    with explained(f"cannot read {entry.source}"), open(entry.source, "rb") as file:
        file.seek(offset)
        data = file.read(size)
        facts = os.fstat(file.fileno())
    if (facts.st_size, facts.st_mtime_ns, len(data)) != (entry.size, entry.modified, size):
        raise Error(f"{entry.source} changed before all of it was sent; leave it as it is until then, or send a copy")
    return data


def parts_of(piece: Piece) -> list[Part]:
    """The parts of a piece that has arrived, once they are known to be intact and to stay in their place."""
    parts, checksum = piece
    if _checksum(parts) != checksum:
        raise Error("a file was damaged on its way; send it again")
    for path, *_ in parts:
        check_inside(path)
    return parts


def check_inside(path: str) -> None:
    if path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise Error(f"refused {path!r}: it leads out of its folder")


def _checksum(parts: list[Part]) -> int:
    total = 0
    for *header, data in parts:
        total = zlib.crc32(data, zlib.crc32(ascii(header).encode(), total))
    return total


@contextlib.contextmanager
def explained(trouble: str) -> Iterator[None]:
    """Say where a full disk, or any other refusal by the system, was met."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise Error(f"{trouble}: {error.strerror or error}") from None
