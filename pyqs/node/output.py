"""What tasks print and log, on the worker's side. `forwarding` is the supervisor's.

Descriptors 1 and 2 are pipes, so output from C code and child processes is caught, and survives a crash.
Python's own writes are wrapped in marks that name their task, since it may be long finished when they are
read. Unmarked output belongs to whatever task the worker is running by then.
"""

import contextlib
import functools
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

RunningTask = Callable[[], tuple[int, str | None]]
"""Gives the (id, note) of the task that a worker is running."""

OPEN, CLOSE = "\0\x1e", "\x1f"
LONGEST_LINE = 64 * 1024
_LINE_BUFFERED = 1


def capture(stdout: int, stderr: int, running: RunningTask) -> None:
    """In a worker: send all output and log records to these pipes."""
    for fd, pipe in (1, stdout), (2, stderr):
        os.dup2(pipe, fd)
        os.close(pipe)
    sys.stdout = sys.__stdout__ = _text_stream(1, running)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _text_stream(2, running)  # type: ignore[misc]
    _flush_c_stdout_by_line()
    logging.root.handlers[:] = [_LogForwarder(running)]
    logging.getLogger("pyqs").handlers.clear()


def _text_stream(fd: int, running: RunningTask) -> Any:
    """Unbuffered, so that a crash loses nothing. The supervisor puts the lines together."""
    return _SharedText(_MarkedFile(fd, running), "utf-8", "backslashreplace", write_through=True)


def _flush_c_stdout_by_line() -> None:
    """On a pipe, `printf` would keep its output until 4 kB had gathered, and lose it in a crash."""
    with contextlib.suppress(ImportError, ValueError):
        import ctypes

        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))


@functools.lru_cache(maxsize=4)
def _marks(mark: tuple[int, str | None, bool]) -> tuple[bytes, bytes]:
    return f"{OPEN}{json.dumps(mark)}{CLOSE}".encode(), f"{OPEN}{CLOSE}".encode()


def _write_marked(fd: int, mark: tuple[int, str | None, bool], data: bytes) -> None:
    rest = memoryview(data.join(_marks(mark)))
    while rest:
        rest = rest[os.write(fd, rest) :]


class _SharedText(io.TextIOWrapper):
    def close(self) -> None:
        """It stays open: the worker's later tasks need it."""


class _MarkedFile(io.FileIO):
    def __init__(self, fd: int, running: RunningTask) -> None:
        super().__init__(fd, "w", closefd=False)
        self._running = running
        self._pipe = os.fstat(fd).st_ino

    def write(self, data: Any) -> int:
        if os.fstat(self.fileno()).st_ino != self._pipe:  # the task has pointed the descriptor at its own file
            return super().write(data)
        _write_marked(self.fileno(), (*self._running(), False), data := bytes(data))
        return len(data)


class _LogForwarder(logging.Handler):
    def __init__(self, running: RunningTask) -> None:
        super().__init__()
        self._running = running
        self._pipe = os.dup(2)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            fields = vars(record) | {"msg": record.message[:LONGEST_LINE], "args": None, "exc_info": None}
            del fields["message"]
            _write_marked(self._pipe, (*self._running(), True), json.dumps(fields, default=repr).encode())
        except Exception:
            self.handleError(record)
