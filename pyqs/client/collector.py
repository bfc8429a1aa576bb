"""The receiving half of a `map` or an `imap`, which makes no future per item. `feeder` is the other."""

import contextlib
import math
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from queue import Empty
from typing import Any

from pyqs.client.feeder import Feeder, Piece
from pyqs.client.progress import MapProgress
from pyqs.packing import calls, failures, parcel
from pyqs.wire import blobs
from pyqs.wire.messages import Failure

_FEWEST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 256, 100_000, 256 * 1024 * 1024
_FLUSH_SECONDS = 0.02
_WAKE_UP = Piece(-1, 0)


class Collector:
    def __init__(self, feeder: Feeder, *, ordered: bool, return_exceptions: bool, progress: MapProgress | None) -> None:
        self._feeder, self._ordered, self._return_exceptions = feeder, ordered, return_exceptions
        self._progress = progress
        self.keep_alive: object = None  # its executor, which shuts down when it is collected
        self._consumed = self._bytes_back = 0
        self._early: dict[int, Piece] = {}
        self._deadline = math.inf
        self._input_error: BaseException | None = None
        self._reading = False  # a thread is reading the input
        self._room = threading.Event()

    def eager(self, timeout: float | None, buffersize: int | None) -> Iterator[Any]:
        """As `Executor.map`: the input is read now, or kept `buffersize` items ahead of the results."""
        if timeout is not None:
            self._deadline = time.monotonic() + timeout
        ahead = buffersize or math.inf
        with self._stopping("withdraw"):
            self._fill(ahead)
        return self._eager_results(ahead)

    def lazy(self) -> Iterator[Any]:
        """A thread reads the input, so that results come even while it waits for the next item."""
        self._feeder.client.link.tell("watch")
        self._reading = True
        threading.Thread(target=self._read, name="pyqs-imap", daemon=True).start()
        with self._stopping("cancel"), self._progress or contextlib.nullcontext():
            while piece := self._next_piece():
                yield from self._values(piece)
                self._consumed += piece.count
                self._room.set()
            if self._input_error:
                raise self._input_error

    def _eager_results(self, ahead: float) -> Iterator[Any]:
        with self._stopping("withdraw"), self._progress or contextlib.nullcontext():
            while piece := self._next_piece():
                yield from self._values(piece)
                self._consumed += piece.count
                self._fill(ahead)

    @contextlib.contextmanager
    def _stopping(self, method: str) -> Generator[None, None, None]:
        try:
            yield
        except BaseException as error:
            self._feeder.stop("cancel" if isinstance(error, KeyboardInterrupt) else method)
            self._room.set()
            raise

    def _fill(self, ahead: float) -> None:
        feeder = self._feeder
        while not feeder.exhausted and (room := ahead - (feeder.sent - self._consumed)) > 0:
            feeder.feed(room)

    def _read(self) -> None:
        try:
            while not self._feeder.exhausted:
                self._room.clear()
                self._fill(self._window())
                if not self._feeder.exhausted:
                    self._room.wait(0.1 if not self._consumed else None)  # at first, nodes may still be joining
        except BaseException as error:
            self._input_error = error
        self._reading = False
        self._feeder.arrived.put(_WAKE_UP)

    def _window(self) -> int:
        """Enough to keep the workers busy behind one slow item, and little enough to keep memory flat."""
        feeder = self._feeder
        appetite = max(feeder.client.appetite, 1)
        per_item = feeder.bytes_sent / max(feeder.sent, 1) + self._bytes_back / max(self._consumed, 1)
        spare = min(max(8 * appetite, _FEWEST_AHEAD), 2 * self._consumed, _BYTES_AHEAD / max(per_item, 1))
        return int(min(2 * appetite + spare, _MOST_AHEAD))

    def _next_piece(self) -> Piece | None:
        feeder = self._feeder
        while self._reading or self._consumed < feeder.sent:
            if piece := self._early.pop(self._consumed, None):
                return piece
            piece = self._wait()
            if piece.error:
                raise piece.error
            if piece.count:
                self._bytes_back += len(piece.data) + blobs.size_of(piece.blobs)
                if self._progress:
                    self._progress.update(piece.count, bool(piece.failure), feeder.sent if feeder.exhausted else None)
                if not self._ordered:
                    return piece
                self._early[piece.index] = piece
        return None

    def _wait(self) -> Piece:
        feeder = self._feeder
        with contextlib.suppress(Empty):
            return feeder.arrived.get_nowait()
        with feeder.client.waiting:
            while self._reading:
                with contextlib.suppress(Empty):
                    return feeder.arrived.get(timeout=_FLUSH_SECONDS)
                feeder.flush()  # the input is slow, so what has been read of it must not wait for more
            try:
                return feeder.arrived.get(timeout=min(max(0, self._deadline - time.monotonic()), threading.TIMEOUT_MAX))
            except Empty:
                raise TimeoutError("the map did not finish within its timeout") from None

    def _values(self, piece: Piece) -> Iterator[Any] | list[Any]:
        if future := piece.future:
            error = CancelledError() if future.cancelled() else future.exception()
            return [future.result() if error is None else self._failed(error)]
        if piece.failure:
            return [self._failed(failures.unpack(piece.data, Failure(*piece.failure)))] * piece.count
        values = calls.unpack_run_results(piece.data)
        del values[piece.count :]
        return map(self._load, values) if list in set(map(type, values)) else values

    def _load(self, value: Any) -> Any:
        try:
            return parcel.load(value[0]) if type(value) is list else value
        except failures.LOAD_ERRORS as problem:
            return self._failed(failures.unloadable_result(problem))

    def _failed(self, error: BaseException) -> BaseException:
        if self._return_exceptions:
            return error
        if isinstance(error, StopIteration):  # would pass for the end of the results
            raise RuntimeError("a task raised StopIteration") from error
        raise error
