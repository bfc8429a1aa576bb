"""How a worker gets blobs, so that each crosses to its host once."""

import contextlib
import fcntl
import os
from collections import OrderedDict
from typing import TextIO

from pyqs.wire import blobs
from pyqs.wire.blobs import Blob
from pyqs.wire.freight import Arrival, Caller, in_pieces, naming_the_place
from pyqs.wire.pool import pool
from pyqs.wire.segments import Segment
from pyqs.wire.siblings import other_nodes, turn_on_host

_CACHE_BYTES = 64 * 1024 * 1024
_CACHE_BLOBS = 1024


class BlobCache:
    """It asks the server last.

    The node's scratch folder has a note for each blob that came in pieces, with the paths at which
    workers have it. The note is locked while one of them fetches the blob, so the others wait for that.
    That one looks in the notes of the host's other nodes first.
    """

    def __init__(self, call: Caller, node_scratch: str) -> None:
        self._call, self._scratch = call, node_scratch
        self._copies: OrderedDict[str, Blob] = OrderedDict()  # those in no segment; the pool has the others
        self._bytes = 0
        self._server_paths: OrderedDict[str, str] = OrderedDict()  # holding these blobs would tie up spares
        self._noted: set[str] = set()

    def fetch(self, blob_id: str) -> Blob:
        if blob := self._copies.get(blob_id):
            self._copies.move_to_end(blob_id)
            return blob
        path = self._server_paths.get(blob_id)
        blob = blobs.recall(blob_id) or blobs.adopt(blob_id, path) or self._from_server(blob_id)
        # A copy that is cheap to get again is kept from its second use on: most have only one.
        if not blob.segment and (path or blob_id not in self._server_paths):
            self._keep_copy(blob)
        return blob

    def _keep_copy(self, blob: Blob) -> None:
        copies = self._copies
        while copies and (self._bytes > _CACHE_BYTES or len(copies) >= _CACHE_BLOBS):
            self._bytes -= len(copies.popitem(last=False)[1].view)
        copies[blob.id] = blob
        self._bytes += len(blob.view)

    def _from_server(self, blob_id: str) -> Blob:
        size, path, start = self._call("locate_blob", blob_id, os.getpid())
        if blob := blobs.adopt(blob_id, path):
            self._server_paths[blob_id] = path
            if len(self._server_paths) > _CACHE_BLOBS:
                self._server_paths.popitem(last=False)
            return blob
        if start:
            return in_pieces(self._call, Arrival(blob_id, size), start)
        return self._once_per_host(blob_id, size)

    def _once_per_host(self, blob_id: str, size: int) -> Blob:
        self._remove_stale_notes()
        self._noted.add(blob_id)
        with naming_the_place(self._scratch), open(_note(self._scratch, blob_id), "a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            if segment := _first_at_hand(note, blob_id):
                return _noted(_blob_in(segment), note)
            with turn_on_host(self._scratch, blob_id) as show_progress:
                if segment := self._at_another_node(blob_id):
                    return _noted(_blob_in(segment), note)
                return _noted(in_pieces(self._call, Arrival(blob_id, size, self._scratch), b"", show_progress), note)

    def _at_another_node(self, blob_id: str) -> Segment | None:
        for folder in other_nodes(self._scratch):
            with contextlib.suppress(OSError), open(_note(folder, blob_id)) as note:
                if os.fstat(note.fileno()).st_uid == os.geteuid() and (segment := _first_at_hand(note, blob_id)):
                    return segment
        return None

    def _remove_stale_notes(self) -> None:
        for blob_id in [blob_id for blob_id in self._noted if blob_id not in pool]:
            self._noted.discard(blob_id)
            with contextlib.suppress(OSError), open(_note(self._scratch, blob_id)) as note:
                fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not _first_at_hand(note, blob_id):
                    os.unlink(note.name)


def _note(node_scratch: str, blob_id: str) -> str:
    return os.path.join(node_scratch, f"blob-{blob_id}")


def _noted(blob: Blob, note: TextIO) -> Blob:
    if blob.segment:
        print(blob.segment.path, file=note, flush=True)
    return blob


def _blob_in(segment: Segment) -> Blob:
    if pool.make_room(segment.size):
        return Blob(segment.id, pool.keep(segment), segment)
    return Blob(segment.id, segment.read())


def _first_at_hand(note: TextIO, blob_id: str) -> Segment | None:
    note.seek(0)
    return next(filter(None, (Segment.open(path, blob_id) for path in note.read().splitlines())), None)
