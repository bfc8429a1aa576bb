"""A parcel is a pickle whose large parts have been taken out and travel as blobs.

Those are its out-of-band buffers, and long stretches of the pickle itself. A stretch ends where a
value does, so that it comes out the same whatever the rest of the call is, and is sent once.
"""

import marshal
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

from pyqs.wire import blobs, memory
from pyqs.wire.blobs import LARGE, Blob

Fetch = Callable[[str], Blob]

_WITH_BLOBS = b"B"  # a pickle starts with another byte


class TooLong(BaseException):
    """Stops a pickler that was expected to write little. No `except Exception` of the user's catches it."""


class ParcelWriter:
    """The file and the buffer callback of a pickler."""

    def __init__(self, make_blob: Callable[[memoryview], Blob]) -> None:
        self.expects_little = False
        self._is_large = False
        self._chunks: list[bytes] = []  # of the stretch that is being written
        self._make_blob = make_blob
        self._stretches: list[bytes] = []
        self._buffers: list[memoryview] = []

    def write(self, chunk: bytes) -> None:
        if len(chunk) >= LARGE:
            self._is_large = True
            if self.expects_little:
                raise TooLong
            if self._chunks and _announces(self._chunks[-1], len(chunk)):
                self._cut()
                self._stretches.append(chunk)
                return
        self._chunks.append(chunk)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if isinstance(view.obj, _StandIn):
            view = view.obj.view
        if len(view) < LARGE:
            return True
        self._is_large = True
        self._buffers.append(view)
        return False

    def _cut(self) -> None:
        self._stretches.append(b"".join(self._chunks))
        self._chunks.clear()

    def run_on(self) -> None:
        """Make the pickle that has just ended lead into the next, which can refer to its objects."""
        self._chunks[-1] = self._chunks[-1].removesuffix(pickle.STOP) + pickle.POP
        self._is_large = True
        self._cut()

    def seal(self, cargo: list[Blob]) -> bytes:
        """The parcel of what has been written. The blobs that it needs are added to `cargo`."""
        if not self._is_large:
            return self._chunks.pop()  # pickle writes nothing until it has `LARGE` bytes, or has finished
        self._cut()

        def ship(data: memoryview) -> str:
            cargo.append(self._make_blob(data))
            return cargo[-1].id

        body = [ship(memoryview(part)) if len(part) >= LARGE else bytes(part) for part in self._stretches]
        buffer_ids = [ship(view) for view in self._buffers]
        self.reset()
        return _WITH_BLOBS + marshal.dumps((body, buffer_ids), 2)

    def reset(self) -> None:
        self._chunks.clear()
        self._stretches.clear()
        self._buffers.clear()
        self._is_large = False


class _StandIn(bytearray):
    view: memoryview


def writable(view: memoryview) -> object:
    """What to pickle for a buffer that is to arrive writable. Pickle would keep a read-only one so."""
    if len(view) < LARGE:
        return bytearray(view)
    stand_in = _StandIn(1)
    stand_in.view = view
    return pickle.PickleBuffer(stand_in)


def _announces(chunk: bytes, size: int) -> bool:
    """Pickle writes a long `bytes` or `str` by itself, after its length. A wrong guess only moves a cut."""
    length = size.to_bytes(8, "little")
    return chunk.endswith((length, length[:4]))


def has_blobs(parcel: bytes) -> bool:
    return parcel[:1] == _WITH_BLOBS


def load(parcel: bytes, fetch: Fetch = blobs.find, loads: Callable[..., Any] = pickle.loads) -> Any:
    if parcel[:1] != _WITH_BLOBS:
        return loads(parcel)
    body, buffer_ids = marshal.loads(parcel[1:])
    # Fetching one blob makes room by dropping unused ones, so hold on to those that are here already.
    _at_hand = [blobs.recall(part) for part in (*body, *buffer_ids) if isinstance(part, str)]
    stretches = [fetch(part).view if isinstance(part, str) else memoryview(part) for part in body]
    buffers = [fetch(blob_id).private() for blob_id in buffer_ids]
    if loads is pickle.loads:
        return pickle.load(_Reader(stretches), buffers=buffers)
    return loads(b"".join(stretches), buffers=buffers)


class _Reader:
    """Stretches as one file. A long `bytes` is copied only into its place, and other threads run between reads."""

    def __init__(self, stretches: list[memoryview]) -> None:
        self._stretches = deque(filter(None, stretches))

    def readinto(self, target: memoryview) -> int:
        memory.prefer_huge_pages(target)
        filled = 0
        while filled < len(target) and self._stretches:
            part = self._next(len(target) - filled)
            memory.copy(target[filled:], part)
            filled += len(part)
        return filled

    def read(self, size: int) -> bytes:
        parts = []
        while size and self._stretches:
            parts.append(self._next(size))
            size -= len(parts[-1])
        return b"".join(parts)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")

    def _next(self, most: int) -> memoryview:
        stretch = self._stretches.popleft()
        if len(stretch) > most:
            self._stretches.appendleft(stretch[most:])
        return stretch[:most]
