"""What tasks print and log, from the worker's descriptors to the supervisor.

Descriptors 1 and 2 are pipes, so output from C code and child processes is caught, and survives a crash.
Python's own writes are wrapped in marks that name their task, since it may be long finished when they are
read. Unmarked output belongs to whatever task the worker is running by then.
"""

import codecs
import contextlib
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from pyqs.wire.messages import Output

RunningTask = Callable[[], tuple[int, str | None]]
"""Gives the (id, note) of the task that a worker is running."""

_OPEN, _CLOSE = "\0\x1e", "\x1f"
_MARK = re.compile(f"{_OPEN}(.*?){_CLOSE}")
_LONGEST_LINE = 64 * 1024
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
    writer = io.BufferedWriter(_MarkedFile(fd, running))
    return io.TextIOWrapper(writer, "utf-8", "backslashreplace", line_buffering=True)


def _flush_c_stdout_by_line() -> None:
    """On a pipe, `printf` would keep its output until 4 kB had gathered, and lose it in a crash."""
    with contextlib.suppress(ImportError, ValueError):
        import ctypes

        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))


def _write_marked(fd: int, mark: list[Any], data: bytes) -> None:
    rest = memoryview(f"{_OPEN}{json.dumps(mark)}{_CLOSE}".encode() + data + f"{_OPEN}{_CLOSE}".encode())
    while rest:
        rest = rest[os.write(fd, rest) :]


class _MarkedFile(io.FileIO):
    def __init__(self, fd: int, running: RunningTask) -> None:
        super().__init__(fd, "w", closefd=False)
        self._running = running
        self._pipe = os.fstat(fd).st_ino

    def write(self, data: Any) -> int:
        if os.fstat(self.fileno()).st_ino != self._pipe:  # the task has pointed the descriptor at its own file
            return super().write(data)
        _write_marked(self.fileno(), [*self._running(), False], bytes(data))
        return len(data)


class _LogForwarder(logging.Handler):
    def __init__(self, running: RunningTask) -> None:
        super().__init__()
        self._running = running
        self._pipe = os.dup(2)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            fields = vars(record) | {"msg": record.message[:_LONGEST_LINE], "args": None, "exc_info": None}
            del fields["message"]
            _write_marked(self._pipe, [*self._running(), True], json.dumps(fields, default=repr).encode())
        except Exception:
            self.handleError(record)


class Tap:
    """In the supervisor: turns what comes down one pipe into `Output` records."""

    def __init__(self, stream: str, running: RunningTask) -> None:
        self.fd, self.writing_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._stream, self._running = stream, running
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unread = ""
        self._mark: list[Any] | None = None
        self.at_end = False

    def read(self) -> list[Output]:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return []
        self.at_end = not data
        text = self._unread + self._decode(data)
        records: list[Output] = []
        start = 0
        for found in _MARK.finditer(text):
            self._add(records, text[start : found.start()])
            start, self._mark = found.end(), _parse_mark(found[1])
        rest = text[start:]
        in_log_record = self._mark and self._mark[2]
        whole = 0 if in_log_record else len(rest.partition(_OPEN)[0].removesuffix(_OPEN[0]))
        if self.at_end or len(rest) > 16 * _LONGEST_LINE:
            whole = len(rest)
        self._add(records, rest[:whole])
        self._unread = rest[whole:]
        return records

    def _add(self, records: list[Output], text: str) -> None:
        if text:
            task, note, is_log = self._mark or (*self._running(), False)
            records.append((task, note, "log" if is_log else self._stream, text))


def _parse_mark(text: str) -> list[Any] | None:
    with contextlib.suppress(ValueError):  # empty ends a mark; binary output may look like one by chance
        if isinstance(mark := json.loads(text or "0"), list) and len(mark) == 3:
            return mark
    return None


class FloodGate:
    """Lets through a burst of output and then a steady flow, and says how much it has cut."""

    BURST, PER_SECOND = 4_000_000, 500_000

    def __init__(self) -> None:
        self._allowance, self._at = float(self.BURST), 0.0
        self._cut = 0

    def admit(self, records: list[Output], now: float) -> list[Output]:
        self._allowance = min(self.BURST, self._allowance + (now - self._at) * self.PER_SECOND)
        self._at = now
        admitted: list[Output] = []
        for record in records:
            task, note, _, text = record
            # Once shut, it opens only with a second's worth in hand, so that output comes in readable stretches.
            if self._allowance < (self.PER_SECOND if self._cut else 0):
                if not self._cut:
                    admitted.append((task, note, "stderr", "[pyqs: too much output; some is cut here]\n"))
                self._cut += len(text)
                continue
            if self._cut:
                admitted.append((task, note, "stderr", f"[pyqs: {self._cut:,} characters were cut]\n"))
                self._cut = 0
            self._allowance -= len(text)
            admitted.append(record)
        return admitted
