"""The output of a run's processes: shown as it comes, and kept in a folder of the run's own."""

import codecs
import contextlib
import os
import re
import select
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pyqs.errors import UsageError

STDOUT, STDERR = 1, 2

_PIPE_FULL = 1 << 20


def make_log_folder(parent: str) -> Path:
    folder = Path(parent).expanduser().absolute() / f"{time.strftime('%Y%m%d_%H%M%S')}_{os.getpid()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot keep logs in {parent}: {error.strerror}; name another folder") from None
    return folder


class Logs:
    def __init__(self, parent: str) -> None:
        self.folder = make_log_folder(parent)
        for screen in sys.stdout, sys.stderr:
            screen.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]  # any bytes pass unchanged
        self.on_reader_gone: Callable[[], object] = lambda: None
        self._inlets: dict[tuple[str, int], int] = {}
        self._copiers: list[threading.Thread] = []
        self._closed, self._closer = os.pipe()

    def inlet(self, name: str, stream: int) -> int:
        """A descriptor for a process to write to. What it writes goes to NAME.log and to our `stream`."""
        if os.path.sameopenfile(STDOUT, STDERR):
            stream = STDOUT  # through one pipe, lines keep their order
        if (name, stream) not in self._inlets:
            outlet, self._inlets[name, stream] = os.pipe()
            file = self.file(name)
            self._copiers.append(threading.Thread(target=self._copy, args=[outlet, file, stream], daemon=True))
            self._copiers[-1].start()
        return self._inlets[name, stream]

    def file(self, name: str) -> int:
        """A new descriptor for NAME.log alone. `close` leaves it open, since a straggler may yet write to it."""
        path = self.folder / (re.sub(r"[^\w.@-]", "_", name) + ".log")
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def close(self) -> None:
        """Pass on all that has been written, without waiting for a stray process that still holds a pipe."""
        os.close(self._closer)
        for copier in self._copiers:
            copier.join()
        for fd in self._closed, *self._inlets.values():
            os.close(fd)

    def _copy(self, outlet: int, file: int, stream: int) -> None:
        poll = select.poll()
        poll.register(outlet, select.POLLIN)
        poll.register(self._closed, select.POLLIN)
        decode = codecs.getincrementaldecoder(sys.stdout.encoding)("surrogateescape").decode
        ready: dict[int, int] = {}
        while self._closed not in ready:
            ready = dict(poll.poll())
            data = os.read(outlet, _PIPE_FULL) if outlet in ready else b""
            with contextlib.suppress(OSError):  # a full disk must not stall the run
                os.write(file, data)
            self._show(stream, decode(data, self._closed in ready))
        os.close(outlet)
        os.close(file)

    def _show(self, stream: int, text: str) -> None:
        screen = sys.stdout if stream == STDOUT else sys.stderr  # a progress display may stand in for these
        try:
            screen.write(text)
            screen.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream)
            if isinstance(error, BrokenPipeError):  # as in `| head`; a closed terminal costs only the view
                self.on_reader_gone()
