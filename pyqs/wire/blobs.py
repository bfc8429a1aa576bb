"""Blobs: immutable bytes that travel beside messages, once, however many tasks refer to them.

A blob lives for as long as something in the process holds it.
"""

import hashlib
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from pyqs.errors import Error
from pyqs.wire.messages import Refs

LARGE = 64 * 1024
"""Anything of this many bytes or more travels as a blob."""


class Blob:
    __slots__ = ("__weakref__", "id", "view")

    def __init__(self, blob_id: str, view: memoryview) -> None:
        self.id, self.view = blob_id, view
        known[blob_id] = self

    def private(self) -> memoryview:
        """The contents, writable, where no other task sees the writes."""
        return memoryview(bytearray(self.view))


known: "weakref.WeakValueDictionary[str, Blob]" = weakref.WeakValueDictionary()


def capture(data: bytes | memoryview) -> Blob:
    """A blob with what `data` holds now. Equal contents give the same blob while it lives."""
    blob_id = hashlib.sha256(data).hexdigest()[:32]
    return known.get(blob_id) or Blob(blob_id, memoryview(bytes(data)))


def find(blob_id: str) -> Blob:
    if blob := known.get(blob_id):
        return blob
    raise Error("the data of a task is no longer on the server")


def size_of(cargo: Iterable[Blob]) -> int:
    return sum(len(blob.view) for blob in cargo)


class Cargo(NamedTuple):
    """The blobs that one pickle needs: their ids for the message, and themselves to keep them alive."""

    refs: Refs = ()
    blobs: tuple[Blob, ...] = ()

    @classmethod
    def of(cls, blobs: Iterable[Blob]) -> "Cargo":
        by_id = {blob.id: blob for blob in blobs}
        return cls(tuple(by_id), tuple(by_id.values()))

    @classmethod
    def find(cls, refs: Refs) -> "Cargo":
        return cls(refs, tuple(map(find, refs))) if refs else NO_CARGO


NO_CARGO = Cargo()
