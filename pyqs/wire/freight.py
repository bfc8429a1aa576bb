"""Moving blobs to and from a server, in pieces, so that other traffic gets its turn."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from pyqs.wire import blobs
from pyqs.wire.blobs import Blob
from pyqs.wire.endpoint import Call, Methods

Caller = Callable[..., Any]
"""`Channel.call`, or something like it."""

_PIECE = 1024 * 1024
_CACHE_BYTES = 256 * 1024 * 1024
_CACHE_BLOBS = 256


def upload(call: Caller, cargo: Iterable[Blob]) -> None:
    """See that the server has these blobs. It holds them for the next message on this connection."""
    by_id = {blob.id: blob for blob in cargo}
    if not by_id:
        return
    for blob_id in call("offer_blobs", list(by_id)):
        view = by_id[blob_id].view
        for offset in range(0, len(view), _PIECE):
            call("put_blob", blob_id, len(view), offset, bytes(view[offset : offset + _PIECE]))


def download(call: Caller, blob_id: str) -> Blob:
    if blob := blobs.known.get(blob_id):
        return blob
    size, piece = call("get_blob", blob_id, 0)
    data = bytearray(piece)
    while len(data) < size:
        data += call("get_blob", blob_id, len(data))[1]
    return Blob(blob_id, memoryview(data))


class BlobCache:
    """A worker's most recently used blobs."""

    def __init__(self, call: Caller, node_scratch: str) -> None:
        self._call = call
        self._recent: OrderedDict[str, Blob] = OrderedDict()
        self._bytes = 0

    def fetch(self, blob_id: str) -> Blob:
        recent = self._recent
        if blob_id in recent:
            recent.move_to_end(blob_id)
            return recent[blob_id]
        blob = recent[blob_id] = download(self._call, blob_id)
        self._bytes += len(blob.view)
        while len(recent) > 1 and (self._bytes > _CACHE_BYTES or len(recent) > _CACHE_BLOBS):
            self._bytes -= len(recent.popitem(last=False)[1].view)
        return blob


class FreightDesk:
    """The server's side."""

    def __init__(self, methods: Methods) -> None:
        methods.offer(self.offer_blobs, self.put_blob, self.get_blob)

    def offer_blobs(self, call: Call, blob_ids: list[str]) -> list[str]:
        assert call.connection
        found = {blob_id: blobs.known.get(blob_id) for blob_id in blob_ids}
        call.connection.uploads.update(found)
        return [blob_id for blob_id, blob in found.items() if blob is None]

    def put_blob(self, call: Call, blob_id: str, size: int, offset: int, piece: bytes) -> None:
        assert call.connection
        uploads = call.connection.uploads
        if offset == 0:
            uploads[blob_id] = bytearray()
        data = uploads[blob_id]
        data += piece
        if len(data) == size:
            uploads[blob_id] = blobs.known.get(blob_id) or Blob(blob_id, memoryview(data))

    def get_blob(self, call: Call, blob_id: str, offset: int) -> tuple[int, bytes]:
        view = blobs.find(blob_id).view
        return len(view), bytes(view[offset : offset + _PIECE])
