"""The server's side of `freight`."""

import contextlib
import socket
import struct
import weakref

from pyqs.errors import Error
from pyqs.wire import blobs
from pyqs.wire.blobs import LARGE
from pyqs.wire.endpoint import Call, Connection, Methods
from pyqs.wire.freight import PIECE, Arrival, travelling
from pyqs.wire.segments import has_memfd

_WORTH_A_CALL = 256 * 1024  # up to this size, a copy for each worker is quicker than asking twice
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class FreightDesk:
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
            arrival = uploads.pop(blob_id) if offset else Arrival(blob_id, size)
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
        return size, None, travelling(blob).view if size <= _WORTH_A_CALL else b""

    def get_blob(self, call: Call, blob_id: str, offset: int) -> memoryview:
        return travelling(blobs.find(blob_id)).view[offset : offset + PIECE]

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
