"""Moving blobs to and from a server.

A neighbour, whose socket leads straight to the server's process, passes the path of a segment.
Any other peer sends pieces, between which other traffic gets its turn.
"""

import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyqs.errors import Error, Unreachable
from pyqs.wire import blobs, memory
from pyqs.wire.blobs import LARGE, Blob
from pyqs.wire.messages import Failure
from pyqs.wire.pool import pool
from pyqs.wire.segments import Segment, has_memfd

Caller = Callable[..., Any]
"""`Channel.call`, or something like it."""

PIECE = 1024 * 1024


def offer(call: Caller, cargo: Iterable[Blob]) -> list[Blob]:
    """Those of the blobs that the server lacks, and cannot map."""
    by_id = {blob.id: blob for blob in cargo}
    if not by_id:
        return []
    wanted = call("offer_blobs", {blob.id: blob.path() for blob in by_id.values()}, os.getpid())
    return [by_id[blob_id] for blob_id in wanted]


def upload(call: Caller, cargo: Iterable[Blob]) -> dict[str, str]:
    """See that the server has these blobs. It holds them for the next message on this connection.

    Returns the ids of those that it has no room for, with its reasons.
    """
    refused = {}
    for blob in offer(call, cargo):
        view = travelling(blob).view
        try:
            for offset in range(0, len(view), PIECE):
                call("put_blob", blob.id, len(view), offset, bytes(view[offset : offset + PIECE]))
        except Unreachable:
            raise
        except Error as error:
            refused[blob.id] = str(error)
    return refused


def failure_of(refs: Iterable[str], refused: dict[str, str]) -> tuple[bytes, Failure] | None:
    """What becomes of a task whose call or result needs these blobs, if one of them was refused."""
    reason = next((refused[ref] for ref in refs if ref in refused), None)
    return (pickle.dumps(Error(reason)), Failure("raised", "Error", reason)) if reason else None


def download(call: Caller, blob_id: str) -> Blob | None:
    """None if there is no room for it here. `blobs.find` then says so."""
    if blob := blobs.recall(blob_id):
        return blob
    size, path, start = call("locate_blob", blob_id, os.getpid())
    try:
        return blobs.adopt(blob_id, path) or in_pieces(call, Arrival(blob_id, size), start)
    except Unreachable:
        raise
    except Error as error:
        blobs.refusals.append((blob_id, str(error)))
        return None


def in_pieces(call: Caller, arrival: "Arrival", piece: bytes, on_piece: Callable[[], None] = lambda: None) -> Blob:
    while not (blob := arrival.add(piece)):
        on_piece()
        piece = call("get_blob", arrival.id, arrival.received)
    return blob


def travelling(blob: Blob) -> Blob:
    if blob.segment:
        blob.segment.travelled = True
    return blob


class Arrival:
    """A blob that comes in pieces: into a segment if one can be had, for others on this host to share."""

    def __init__(self, blob_id: str, size: int, folder: str | None = None) -> None:
        self.id, self._size, self._folder = blob_id, size, folder
        self.received = 0
        self._segment: Segment | None = None
        if size >= LARGE and (has_memfd() or folder):
            with contextlib.suppress(OSError):
                self._segment = pool.take(size, folder)
        self._own = memory.allocate(0 if self._segment else size)

    def add(self, piece: bytes) -> Blob | None:
        """Returns the blob with its last piece."""
        offset, segment = self.received, self._segment
        self.received += len(piece)
        if not segment:
            self._own[offset : self.received] = piece
            return blobs.known.get(self.id) or Blob(self.id, self._own) if self.received == self._size else None
        with naming_the_place(None if has_memfd() else self._folder):
            segment.write(offset, memoryview(piece))
            if self.received < self._size:
                return None
            segment.label(self.id, self._size)
        return blobs.known.get(self.id) or travelling(Blob(self.id, pool.keep(segment), segment))


@contextlib.contextmanager
def naming_the_place(folder: str | None) -> Iterator[None]:
    """Say where there was no room: in that folder, or else in shared memory."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        place = f"the scratch folder {folder}" if folder else "shared memory"
        remedy = "point TMPDIR at another disk" if folder else "send the value in parts"
        raise Error(
            f"cannot keep a task's data in {place} on {socket.gethostname()}: {error.strerror}; "
            f"make room there, or {remedy}"
        ) from None
