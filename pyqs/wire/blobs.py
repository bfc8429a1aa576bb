"""Blobs: immutable bytes that travel beside messages, once, however many tasks refer to them.

A blob lives for as long as something in the process holds it. Its id is a hash or a random number,
so it never names other contents, in any process or run.
"""

import contextlib
import hashlib
import os
import weakref
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pyqs.errors import Error
from pyqs.wire import memory
from pyqs.wire.messages import Refs
from pyqs.wire.pool import BULKY, pool
from pyqs.wire.segments import Segment, has_memfd

LARGE = 64 * 1024
"""Anything of this many bytes or more travels as a blob."""

WORTH_MAPPING = 1024 * 1024
"""Up to this size a copy is quicker than a mapping."""


class Blob:
    __slots__ = ("__weakref__", "id", "segment", "view")

    def __init__(self, blob_id: str, view: memoryview, segment: Segment | None = None) -> None:
        self.id, self.view, self.segment = blob_id, view, segment
        known[blob_id] = self

    def private(self) -> memoryview:
        """The contents, writable, where no other task sees the writes. It may outlive the blob."""
        mapped = self.segment.copy_on_write() if self.segment and len(self.view) > WORTH_MAPPING else None
        return mapped or memory.duplicate(self.view)

    def path(self) -> str | None:
        """Where a process on this host can open it. One that found no segment earlier may find one now."""
        can_move = not self.segment and LARGE <= len(self.view) <= BULKY
        if can_move and (segment := _shared_copy(self.id, self.view, urgent=True)):
            self.view, self.segment = pool.keep(segment), segment
        return self.segment.path if self.segment else None


known: "weakref.WeakValueDictionary[str, Blob]" = weakref.WeakValueDictionary()

refusals: deque[tuple[str, str]] = deque(maxlen=1024)
"""(id, reason) for the latest blobs that this process could not take in. Whoever needs one is told why."""


def capture(data: bytes | memoryview) -> Blob:
    """A blob of code or a context. Equal contents give the same id, in every process."""
    blob_id = hashlib.sha256(data).hexdigest()[:32]
    return known.get(blob_id) or Blob(blob_id, memoryview(bytes(data)))


def snapshot(data: memoryview) -> Blob:
    """A new blob with what `data` holds now."""
    blob_id = os.urandom(16).hex()
    if segment := _shared_copy(blob_id, data):
        return Blob(blob_id, pool.keep(segment), segment)
    return Blob(blob_id, memory.duplicate(data))


def _shared_copy(blob_id: str, data: memoryview, *, urgent: bool = False) -> Segment | None:
    with contextlib.suppress(OSError):  # such as `ulimit -f`, which does not hold for the process's own memory
        if has_memfd() and (segment := pool.take(len(data), urgent=urgent)):
            segment.write(0, data)
            segment.label(blob_id, len(data))
            return segment
    return None


def adopt(blob_id: str, path: str | None) -> Blob | None:
    """The blob that another process of this host has at `path`, if it can be had quickly."""
    if path and (segment := Segment.open(path, blob_id)):
        if segment.size > WORTH_MAPPING and pool.make_room(segment.size):
            with contextlib.suppress(OSError):
                return Blob(blob_id, segment.view(), segment)
        if segment.size <= BULKY:
            return Blob(blob_id, segment.read())
    return None


def recall(blob_id: str) -> Blob | None:
    """A blob that lives, or that has gone but is still in a spare segment."""
    if blob := known.get(blob_id):
        return blob
    spare = pool.revive(blob_id)
    return spare and Blob(blob_id, *spare)


def find(blob_id: str) -> Blob:
    if blob := known.get(blob_id):
        return blob
    raise Error(dict(refusals.copy()).get(blob_id, "the data of a task is no longer on the server"))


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
