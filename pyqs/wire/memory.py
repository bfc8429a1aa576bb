"""Copying and comparing large buffers without the GIL, which the server's thread needs meanwhile."""

import functools
import mmap
from typing import Any

from pyqs.errors import Error

_SHORT = 1024 * 1024  # giving up the GIL would cost more than copying this much
_HUGE_PAGE = 2 * 1024 * 1024
_POPULATE_READ = 22  # advice that Linux has had since 5.14, and that `mmap` has no name for


def allocate(size: int) -> memoryview:
    """Zeroed memory of this process's own."""
    try:
        if size < 2 * _HUGE_PAGE:
            return memoryview(bytearray(size))
        pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    except (MemoryError, OSError):
        raise Error(f"memory is full: there is no room for a value of {size:,} bytes; send it in parts") from None
    prefer_huge_pages(memoryview(pages))
    return memoryview(pages)[:size]


def prefer_huge_pages(fresh: memoryview) -> None:
    """For memory that is about to be filled, which takes five times as long in small pages."""
    if len(fresh) >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = _address(fresh)
        skipped = -start % mmap.PAGESIZE
        _c().madvise(start + skipped, len(fresh) - skipped, mmap.MADV_HUGEPAGE)


def duplicate(view: memoryview) -> memoryview:
    if len(view) <= _SHORT:
        return memoryview(bytearray(view))
    target = allocate(len(view))
    copy(target, view)
    return target


def copy(target: memoryview, source: memoryview) -> None:
    """Fill the start of `target`."""
    target = target[: len(source)]
    if len(source) <= _SHORT or len(target) < len(source):
        target[:] = source
    else:
        _c().memmove(_address(target), _address(source), len(source))


def equal(one: memoryview, other: memoryview) -> bool:
    """`==` on views goes byte by byte, at a fiftieth of this speed."""
    return len(one) == len(other) and not _c().memcmp(_address(one), _address(other), len(one))


def map_in(mapped: memoryview) -> None:
    """Enter a memfd's pages in the page table all at once, which is quicker than a fault for each."""
    _c().madvise(_address(mapped), len(mapped), _POPULATE_READ)


def _address(view: memoryview) -> int:
    """Good for as long as the caller holds `view`. `ctypes` itself tells it for writable buffers only."""
    c = _c()
    buffer = c.Py_buffer()
    c.python.PyObject_GetBuffer(view, buffer, 0)
    address: int = buffer[0]
    c.python.PyBuffer_Release(buffer)
    return address


@functools.cache
def _c() -> Any:
    import ctypes
    from ctypes import c_int, c_size_t, c_void_p, py_object

    c: Any = ctypes.CDLL(None)
    c.memmove.argtypes = c.memcmp.argtypes = c_void_p, c_void_p, c_size_t
    c.madvise.argtypes = c_void_p, c_size_t, c_int
    c.python = ctypes.PyDLL(None)  # not `pythonapi`, whose signatures other libraries set as they please
    c.python.PyObject_GetBuffer.argtypes = py_object, c_void_p, c_int
    c.python.PyBuffer_Release.argtypes = (c_void_p,)
    c.python.PyBuffer_Release.restype = None
    c.Py_buffer = c_void_p * 11  # part of the stable ABI; the address comes first
    return c
