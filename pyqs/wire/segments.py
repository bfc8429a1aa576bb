"""Segments: files in memory, each with one blob, that the processes of one host map together.

A segment is a memfd, which has no name to leave behind; others open it through its holder's `/proc`.
Where there is no memfd it is a file in a node's scratch folder.

Its maker may fill it again, so a reader takes a shared `flock` and only then trusts the label on the
first page. The kernel keeps that lock for as long as the reader's mapping lives, in a forked child
too, and frees it when the reader is killed. No message has to say that a segment is free.
"""

import contextlib
import fcntl
import mmap
import os
import resource
import struct
import weakref
from collections.abc import Callable
from typing import Any

from pyqs.wire import memory

_NAME = "pyqs"
_LABEL = struct.Struct("32sQ")  # the blob's id and size
_START = mmap.ALLOCATIONGRANULARITY
_MOST_PRIVATE_VIEWS = 64

open_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()
_private_views: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def has_memfd() -> bool:
    return hasattr(os, "memfd_create")


def descriptor_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 65536 if limit == resource.RLIM_INFINITY else min(limit, 65536)


class Segment:
    """It takes two file descriptors, since `mmap` keeps one of its own."""

    def __init__(self, fd: int, file: str | None) -> None:
        self._fd = fd
        self.path = file or f"/proc/{os.getpid()}/fd/{fd}"
        self.id, self.size = "", 0
        self.capacity = 0  # stays so in one that another process made
        self.travelled = False  # its blob has crossed a socket, and would have to again if it were forgotten
        self._fillings = 0
        self._pages: mmap.mmap | None = None
        self._window: Callable[[], Any] = lambda: None
        weakref.finalize(self, os.close, fd).atexit = False
        open_segments.add(self)

    @classmethod
    def create(cls, capacity: int, folder: str | None) -> "Segment":
        if has_memfd():
            segment = cls(os.memfd_create(_NAME), None)
        else:
            import tempfile

            segment = cls(*tempfile.mkstemp(dir=folder))
            weakref.finalize(segment, _remove, segment.path, os.getpid())
        os.ftruncate(segment._fd, _START + capacity)
        segment._pages = mmap.mmap(segment._fd, capacity, offset=_START)
        segment.capacity = capacity
        return segment

    @classmethod
    def open(cls, path: str, blob_id: str) -> "Segment | None":
        """None unless `path` still leads to that blob. It will then hold it for as long as we look."""
        is_memfd = path.startswith("/proc/")
        with contextlib.suppress(OSError, struct.error):
            # The descriptor may stand for a pipe or a device by now, and those must not be opened.
            if is_memfd and not os.readlink(path).startswith(f"/memfd:{_NAME} "):
                return None
            segment = cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), None if is_memfd else path)
            fcntl.flock(segment._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            label, segment.size = _LABEL.unpack(os.pread(segment._fd, _LABEL.size, 0))
            if label == blob_id.encode():
                segment.id = blob_id
                return segment
        return None

    @property
    def is_viewed(self) -> bool:
        """Whether anything in this process holds what `view` returned, or a slice of it."""
        return self._window() is not None

    def reclaim(self) -> bool:
        """Take the label off, so that it can be filled again, unless somebody reads it."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        os.pwrite(self._fd, bytes(_LABEL.size), 0)
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        self.id, self.travelled = "", False
        return True

    def write(self, offset: int, data: memoryview) -> None:
        assert self._pages
        # A system call makes new pages the quickest, and reports a full disk where a mapping would crash.
        if not self._fillings or not has_memfd():
            while data:
                written = os.pwrite(self._fd, data, _START + offset)
                offset, data = offset + written, data[written:]
            return
        target = memoryview(self._pages)[offset : offset + len(data)]
        if self._fillings == 1:
            memory.map_in(target)
        memory.copy(target, data)

    def label(self, blob_id: str, size: int) -> None:
        """It is full, and others may open it."""
        os.pwrite(self._fd, _LABEL.pack(blob_id.encode(), size), 0)
        self.id, self.size = blob_id, size
        self._fillings += 1

    def view(self) -> memoryview:
        # Views and their slices hold the object behind them, so one of its own tells when the last has gone.
        if (window := self._window()) is None:
            if self._pages:
                import ctypes

                window = (ctypes.c_ubyte * self.capacity).from_buffer(self._pages)
            else:
                window = mmap.mmap(self._fd, self.size, access=mmap.ACCESS_READ, offset=_START)
            self._window = weakref.ref(window)
        return memoryview(window).cast("B")[: self.size].toreadonly()

    def read(self) -> memoryview:
        """A copy, which needs no descriptor."""
        rest = target = memory.allocate(self.size)
        while rest:
            rest = rest[os.preadv(self._fd, [rest], _START + self.size - len(rest)) :]
        return target

    def copy_on_write(self) -> memoryview | None:
        """A private view with a lock of its own. None if descriptors are short."""
        if len(_private_views) < min(_MOST_PRIVATE_VIEWS, descriptor_limit() // 16):
            with contextlib.suppress(OSError):
                if again := Segment.open(self.path, self.id):
                    pages = mmap.mmap(again._fd, self.size, access=mmap.ACCESS_COPY, offset=_START)
                    _private_views.add(pages)
                    return memoryview(pages)
        return None


def _remove(path: str, maker: int) -> None:
    if os.getpid() == maker:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
