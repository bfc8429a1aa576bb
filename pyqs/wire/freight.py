"""Moving blobs to and from a server.

A neighbour, whose socket leads straight to the server's process, passes the path of a segment.
Any other peer sends pieces, between which other traffic gets its turn.
"""

import contextlib
import fcntl
import functools
import os
import pickle
import socket
import struct
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from pyqs.errors import Error, Unreachable
from pyqs.wire import blobs, memory
from pyqs.wire.blobs import LARGE, Blob
from pyqs.wire.endpoint import Call, Connection, Methods
from pyqs.wire.messages import Failure
from pyqs.wire.pool import pool
from pyqs.wire.segments import Segment, has_memfd

Caller = Callable[..., Any]
"""`Channel.call`, or something like it."""

_PIECE = 1024 * 1024
_WORTH_A_CALL = 256 * 1024  # up to this size, a copy for each worker is quicker than asking twice
_CACHE_BYTES = 64 * 1024 * 1024
_CACHE_BLOBS = 1024
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SCRATCH_PREFIX = "pyqs-node-"
_STALLED_SECONDS = 10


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
        view = _travelling(blob).view
        try:
            for offset in range(0, len(view), _PIECE):
                call("put_blob", blob.id, len(view), offset, bytes(view[offset : offset + _PIECE]))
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
        return blobs.adopt(blob_id, path) or _in_pieces(call, _Arrival(blob_id, size), start)
    except Unreachable:
        raise
    except Error as error:
        blobs.refusals.append((blob_id, str(error)))
        return None


def _in_pieces(call: Caller, arrival: "_Arrival", piece: bytes, on_piece: Callable[[], None] = lambda: None) -> Blob:
    while not (blob := arrival.add(piece)):
        on_piece()
        piece = call("get_blob", arrival.id, arrival.received)
    return blob


def _travelling(blob: Blob) -> Blob:
    if blob.segment:
        blob.segment.travelled = True
    return blob


class _Arrival:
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
        with _naming(None if has_memfd() else self._folder):
            segment.write(offset, memoryview(piece))
            if self.received < self._size:
                return None
            segment.label(self.id, self._size)
        return blobs.known.get(self.id) or _travelling(Blob(self.id, pool.keep(segment), segment))


@contextlib.contextmanager
def _naming(folder: str | None) -> Iterator[None]:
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


def other_nodes(node_scratch: str) -> list[str]:
    """The scratch folders of this user's other nodes on this host, if they have the same TMPDIR."""
    parent = os.path.dirname(node_scratch)
    try:
        return [folder for folder in _scratch_folders(parent, os.stat(parent).st_mtime_ns) if folder != node_scratch]
    except OSError:
        return []


@functools.lru_cache(maxsize=1)
def _scratch_folders(parent: str, _modified: int) -> list[str]:
    folders = []
    for path in (os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(_SCRATCH_PREFIX)):
        with contextlib.suppress(OSError):
            if os.lstat(path).st_uid == os.geteuid():
                folders.append(path)
    return folders


@contextlib.contextmanager
def turn_on_host(node_scratch: str, name: str) -> Iterator[Callable[[], None]]:
    """Wait while another node fetches `name`. Yields what to call after each piece, or others stop waiting.

    Each node makes a file and then locks, in one order, all that it sees. Of any two, one sees the other's.
    A node writes in no folder but its own, so nothing is left when the last has gone.
    """
    held: list[TextIO] = []

    def show_progress() -> None:
        for file in held:
            os.utime(file.fileno())

    with contextlib.ExitStack() as stack:
        own = os.path.join(node_scratch, f"turn-{name}")
        open(own, "w").close()
        stack.callback(os.unlink, own)
        for folder in sorted([node_scratch, *other_nodes(node_scratch)]):
            with contextlib.suppress(OSError):
                file = stack.enter_context(open(os.path.join(folder, f"turn-{name}")))
                while not (is_ours := _try_to_lock(file)) and _age(file) < _STALLED_SECONDS:
                    show_progress()
                    time.sleep(0.01)
                if is_ours:
                    held.append(file)
        yield show_progress


def _try_to_lock(file: TextIO) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _age(file: TextIO) -> float:
    return abs(time.time() - os.fstat(file.fileno()).st_mtime)


class BlobCache:
    """How a worker gets blobs. It asks the server last.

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
            return _in_pieces(self._call, _Arrival(blob_id, size), start)
        return self._once_per_host(blob_id, size)

    def _once_per_host(self, blob_id: str, size: int) -> Blob:
        self._remove_stale_notes()
        self._noted.add(blob_id)
        with _naming(self._scratch), open(_note(self._scratch, blob_id), "a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            if segment := _first_at_hand(note, blob_id):
                return _noted(_blob_in(segment), note)
            with turn_on_host(self._scratch, blob_id) as show_progress:
                if segment := self._at_another_node(blob_id):
                    return _noted(_blob_in(segment), note)
                return _noted(_in_pieces(self._call, _Arrival(blob_id, size, self._scratch), b"", show_progress), note)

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


class FreightDesk:
    """The server's side."""

    def __init__(self, methods: Methods) -> None:
        self._neighbours: weakref.WeakKeyDictionary[Connection, bool] = weakref.WeakKeyDictionary()
        methods.offer(self.offer_blobs, self.put_blob, self.locate_blob, self.get_blob)

    def offer_blobs(self, call: Call, paths: dict[str, str | None], pid: int) -> list[str]:
        """Answers with the ids of those that must come in pieces."""
        assert call.connection
        uploads = call.connection.uploads
        for blob_id, path in paths.items():
            uploads[blob_id] = blobs.recall(blob_id)
            if path and not uploads[blob_id] and self._is_neighbour(call.connection, pid):
                with contextlib.suppress(Error):  # if there is no room, `put_blob` says so for this blob alone
                    uploads[blob_id] = blobs.adopt(blob_id, path)
        return [blob_id for blob_id in paths if not uploads[blob_id]]

    def put_blob(self, call: Call, blob_id: str, size: int, offset: int, piece: bytes) -> None:
        assert call.connection
        uploads = call.connection.uploads
        try:
            arrival = uploads.pop(blob_id) if offset else _Arrival(blob_id, size)
            uploads[blob_id] = arrival.add(piece) or arrival
        except Error as error:
            reason = f"the server could not take a value: {error}"
            blobs.refusals.append((blob_id, reason))
            raise Error(reason) from None

    def locate_blob(self, call: Call, blob_id: str, pid: int) -> tuple[int, str | None, bytes | memoryview]:
        """(its size, its path if the caller is a neighbour, its contents if they are short)."""
        assert call.connection
        blob = blobs.find(blob_id)
        size = len(blob.view)
        if size >= LARGE and self._is_neighbour(call.connection, pid) and (path := blob.path()):
            return size, path, b""
        return size, None, _travelling(blob).view if size <= _WORTH_A_CALL else b""

    def get_blob(self, call: Call, blob_id: str, offset: int) -> memoryview:
        return _travelling(blobs.find(blob_id)).view[offset : offset + _PIECE]

    def _is_neighbour(self, connection: Connection, pid: int) -> bool:
        if connection not in self._neighbours:
            self._neighbours[connection] = has_memfd() and _leads_to(connection.stream.sock, pid)
        return self._neighbours[connection]


def _leads_to(sock: socket.socket, pid: int) -> bool:
    """Whether that very process holds the other end, and not a relay such as `ssh`."""
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return bool(_CREDENTIALS.unpack(credentials)[0] == pid)
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        ends = sock.getpeername()[:2], sock.getsockname()[:2]
        return any((each.laddr, each.raddr) == ends for each in psutil.Process(pid).net_connections("tcp"))
    return False
