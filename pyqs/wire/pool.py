"""A process's segments. One whose blob has gone stays for a while as a spare, which serves two ends.

Filling it again is ten times as fast as filling new pages. And until then it is a cache: the blob
comes back under its old id, which other hosts may still know.
"""

import contextlib
import os
import threading
import time

from pyqs.wire.segments import Segment, descriptor_limit, open_segments

BULKY = 8 * 1024 * 1024
"""More than this takes too long to copy on the server's thread."""

_SPARE_BYTES = 256 * 1024 * 1024
_SPARE_SECONDS = 30
_EXCESS_SECONDS = 3  # for spares beyond `_SPARE_BYTES`: enough to get from one task to the next
_USUAL_SEGMENTS = 128  # a program that uses `select` breaks at descriptor 1024


class Pool:
    """Any thread may use it."""

    _is_swept: bool

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)  # or both would fill the same spares

    def take(self, size: int, folder: str | None = None, *, urgent: bool = False) -> Segment | None:
        """An empty segment, or None if descriptors are short. A few are kept for blobs that are leaving now."""
        step = 1 << (size.bit_length() - 4)
        capacity = size + -size % step
        with self._lock:
            for blob_id, (segment, _) in self._kept.items():
                fits = segment.capacity == capacity and not segment.travelled
                if fits and not segment.is_viewed and segment.reclaim():
                    del self._kept[blob_id]
                    return segment
            self._drop(self._excess())
            return Segment.create(capacity, folder) if self.make_room(size, urgent=urgent) else None

    def make_room(self, size: int, *, urgent: bool = False) -> bool:
        """Whether one more segment may be open, at the cost of a spare if need be."""
        limit = descriptor_limit()
        usual = min(limit // 8, _USUAL_SEGMENTS)
        most = limit // 4 if size > BULKY else usual if urgent else usual * 3 // 4
        if (too_many := len(open_segments) + 1 - most) <= 0:
            return True
        with self._lock:
            spares = self._spares()
            if len(spares) >= too_many:
                self._drop(spares[:too_many])
            return len(spares) >= too_many

    def keep(self, segment: Segment) -> memoryview:
        """Add a full segment. It is in use while the view that this returns lives."""
        with self._lock:
            view = segment.view()
            self._kept.pop(segment.id, None)
            self._kept[segment.id] = segment, time.monotonic()
            if not self._is_swept:
                with contextlib.suppress(RuntimeError):  # the interpreter is ending
                    threading.Thread(target=self._sweep, name="pyqs-spares", daemon=True).start()
                    self._is_swept = True
            return view

    def revive(self, blob_id: str) -> tuple[memoryview, Segment] | None:
        with self._lock:
            kept = self._kept.get(blob_id)
            return kept and (self.keep(kept[0]), kept[0])

    def __contains__(self, blob_id: str) -> bool:
        return blob_id in self._kept

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._kept: dict[str, tuple[Segment, float]] = {}  # with the time of its last use; the oldest first
        self._is_swept = False

    def _spares(self) -> list[str]:
        return [blob_id for blob_id, (segment, _) in self._kept.items() if not segment.is_viewed]

    def _excess(self) -> list[str]:
        """The spares that do not fit in the limit beside newer ones."""
        excess, room = [], _SPARE_BYTES
        for blob_id in reversed(self._spares()):
            if (size := self._kept[blob_id][0].size) <= room:
                room -= size
            else:
                excess.append(blob_id)
        return excess

    def _drop(self, blob_ids: list[str]) -> None:
        dropped = [self._kept.pop(blob_id)[0] for blob_id in blob_ids]
        if sum(segment.size for segment in dropped) > _SPARE_BYTES:  # freeing takes 0.1 s a gigabyte
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=dropped.clear, name="pyqs-spares", daemon=True).start()

    def _sweep(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                self._drop(self._expired(time.monotonic()))
                if not self._kept:
                    self._is_swept = False
                    return

    def _expired(self, now: float) -> list[str]:
        self._kept.update({blob_id: (kept[0], now) for blob_id, kept in self._kept.items() if kept[0].is_viewed})
        excess = self._excess()
        return [
            blob_id
            for blob_id, (_, used) in self._kept.items()
            if now - used > (_EXCESS_SECONDS if blob_id in excess else _SPARE_SECONDS)
        ]


pool = Pool()
