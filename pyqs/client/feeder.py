"""The sending half of a map: reads its input, and sends it in runs with the function pickled once."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from pyqs.client.client import Client
from pyqs.errors import NotPicklable
from pyqs.packing import calls, parcel
from pyqs.packing.packer import blame
from pyqs.task import Terms
from pyqs.wire import blobs
from pyqs.wire.blobs import LARGE, Blob, Cargo

_LONGEST_RUN = 8192
_READ_SECONDS = 0.005


class Piece(NamedTuple):
    """The outcomes of `count` items from `index` on: results still pickled, a failure, or an error of ours."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    data: bytes = b""
    failure: Any = None
    blobs: tuple[Blob, ...] = ()
    future: Future[Any] | None = None  # for an item that went as a task of its own
    error: BaseException | None = None


class _Run:
    """The client's recipient for one run."""

    def __init__(self, feeder: "Feeder", index: int, count: int) -> None:
        self._feeder, self._index, self.count = feeder, index, count
        self._missing = count
        self.number = 0

    def deliver(self, offset: int, count: int, data: bytes, failure: Any) -> bool:
        feeder = self._feeder
        feeder.arrived.put(Piece(self._index + offset, count, data, failure, feeder.client.arriving_blobs))
        self._missing -= count
        if not self._missing:
            feeder.unfinished.pop(self.number, None)
        return not self._missing

    def fail(self, error: BaseException, *, cancelled: bool = False) -> None:
        self._feeder.arrived.put(Piece(-1, 0, error=CancelledError() if cancelled else error))


class Feeder:
    def __init__(
        self, client: Client, terms: Terms, function: Callable[..., Any], iterables: tuple[Iterable[Any], ...]
    ) -> None:
        self.client, self._terms, self._function = client, terms, function
        self._spread = len(iterables) != 1
        self._input: Iterator[Any] = zip(*iterables, strict=False) if self._spread else iter(iterables[0])
        try:
            self._parcel, self._cargo, inputs = client.packer.pack(function)
        except NotPicklable:
            raise
        except Exception as error:
            blame(error, [("the function", function)], function)
        # A journal knows tasks one by one, and only a task of its own can wait for a future.
        self._one_by_one = bool(client.make_key or inputs)
        self._map_id = os.urandom(16)
        self.arrived: SimpleQueue[Piece] = SimpleQueue()
        self.unfinished: dict[int, int] = {}  # first task number to count
        self.read = self.sent = self.bytes_sent = 0
        self.exhausted = False
        self._stride = 16
        self._unsent: list[Any] = []
        self._has_parcels = False
        self._sending = threading.Lock()

    def feed(self, limit: float) -> None:
        """Read and send one run of at most `limit` items. A slow input makes for short runs."""
        started = time.monotonic()
        wanted = int(min(self._stride, limit))
        keep, small = self._unsent.append, calls.SMALL_ATOMS if not self._one_by_one else ()
        size = count = 0
        try:
            for count, item in enumerate(itertools.islice(self._input, wanted), 1):
                if type(item) in small:
                    keep(item)
                elif (size := size + self._keep_other(item, self.read + count - 1)) >= LARGE:
                    break
            else:
                self.exhausted = count < wanted
        finally:
            self.flush()
            self.read = self.sent
        quick = time.monotonic() - started < _READ_SECONDS
        self._stride = min(4 * self._stride, _LONGEST_RUN) if quick else max(1, self._stride // 2)

    def flush(self) -> None:
        """Send what has been read. Another thread may call this while `feed` waits for the input."""
        with self._sending:
            if not (count := len(self._unsent)):
                return
            items = self._unsent[:count]
            del self._unsent[:count]
            parcels = [item for item in items if type(item) is list] if self._has_parcels else []
            needed = {blob for item in parcels for blob in item.pop().blobs}
            run = calls.Run(self._map_id, self._parcel, self._cargo.refs[0], items, self._spread, bool(parcels))
            data = calls.pack_run(run)
            cargo = Cargo.of([*self._cargo.blobs, *needed]) if needed else self._cargo
            recipient = _Run(self, self.sent, count)
            number = recipient.number = self.client.register(recipient, count)
            self.unfinished[number] = count
            note = getattr(self._function, "__name__", None)
            self.client.link.add("submit", (number, count, 0, data, cargo.refs, self._terms, note, None), cargo)
            self.sent += count
            self.bytes_sent += len(data) + blobs.size_of(needed)

    def stop(self, method: str) -> None:
        """Have the server "withdraw" or "cancel" what is unfinished."""
        self.exhausted = True
        if spans := list(self.unfinished.copy().items()):
            self.client.stop_all(spans, method)

    def _keep_other(self, item: Any, index: int) -> int:
        """Keep an item that is not a number, as it is now. Returns about how many bytes it takes."""
        if not self._one_by_one:
            if (size := calls.plain_size(item)) < LARGE:
                self._unsent.append(item)
                return size
            try:
                data, cargo, inputs = self.client.packer.pack(item)
            except NotPicklable:
                raise
            except Exception as error:
                parts = item if self._spread else [item]
                blame(error, ((f"item {index} of the input", part) for part in parts), self._function)
            if not inputs:
                self._has_parcels = True
                self._unsent.append([data, cargo.refs[0], cargo])
                return LARGE if parcel.has_blobs(data) else len(data)
        self._send_alone(item)
        return 0

    def _send_alone(self, item: Any) -> None:
        self.flush()
        with self._sending:
            future = self.client.submit(self._terms, self._function, item if self._spread else (item,), None)
            self.unfinished[future.number] = 1
            Future.add_done_callback(future, partial(self._alone_done, self.sent))
            self.sent += 1

    def _alone_done(self, index: int, future: Any) -> None:
        self.unfinished.pop(future.number, None)
        self.arrived.put(Piece(index, 1, future=future))
