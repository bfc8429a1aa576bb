"""A parcel is a pickle whose large parts have been taken out and travel as blobs."""

import marshal
import pickle
from collections.abc import Callable
from typing import Any

from pyqs.wire import blobs
from pyqs.wire.blobs import LARGE, Blob

Fetch = Callable[[str], Blob]

_WITH_BLOBS = b"B"  # a pickle starts with another byte


class ParcelWriter:
    """The file and the buffer callback of a pickler."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._buffers: list[Blob] = []
        self.write = self._chunks.append

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < LARGE:
            return True
        self._buffers.append(blobs.capture(view))
        return False

    def seal(self, cargo: list[Blob]) -> bytes:
        """The parcel of what has been written. The blobs that it needs are added to `cargo`."""
        data = b"".join(self._chunks)
        if len(data) < LARGE and not self._buffers:
            return data
        cargo += self._buffers
        body: bytes | str = data
        if len(data) >= LARGE:
            cargo.append(blobs.capture(data))
            body = cargo[-1].id
        return _WITH_BLOBS + marshal.dumps((body, [blob.id for blob in self._buffers]), 2)

    def reset(self) -> None:
        self._chunks.clear()
        self._buffers.clear()


def has_blobs(parcel: bytes) -> bool:
    return parcel[:1] == _WITH_BLOBS


def load(parcel: bytes, fetch: Fetch = blobs.find, loads: Callable[..., Any] = pickle.loads) -> Any:
    if not has_blobs(parcel):
        return loads(parcel)
    body, buffers = marshal.loads(parcel[1:])
    data = fetch(body).view if isinstance(body, str) else body
    return loads(data, buffers=[fetch(blob_id).private() for blob_id in buffers])
