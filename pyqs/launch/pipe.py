"""A byte stream to a running command."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from pyqs.errors import Error

OnStderr = Callable[[bytes], object]

_KEPT_BYTES = 4000


class Tail:
    """The last few lines of some output, for an error message."""

    def __init__(self) -> None:
        self._kept = b""

    def add(self, data: bytes) -> None:
        self._kept = (self._kept + data)[-_KEPT_BYTES:]

    def __str__(self) -> str:
        lines = self._kept.decode(errors="replace").splitlines()
        return "\n    ".join(line.rstrip() for line in lines if line.strip())


class Pipe(ABC):
    """`sock` is the command's standard input and output; its standard error goes to `on_stderr`.

    `sock.shutdown(SHUT_WR)` ends the input. The methods may be used from any thread.
    """

    def __init__(self) -> None:
        self.sock, self._far_end = socket.socketpair()
        self.stderr = Tail()
        self.on_stderr: OnStderr = self.stderr.add
        self._status: int | None = None
        self._ended = threading.Event()

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, which is 255 if SSH itself failed; None if the command still runs."""
        self._ended.wait(timeout)
        return self._status

    def cut(self) -> None:
        """Hang up, which wakes whoever reads or writes `sock`. A remote command sees its input end."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)
        if not self._ended.is_set():
            self._abort()

    def close(self) -> None:
        self.cut()
        self.sock.close()

    @abstractmethod
    def _abort(self) -> None: ...

    def _end(self, status: int) -> None:
        self._status = status
        self._ended.set()


class ProcessPipe(Pipe):
    """To a process on this machine, which may be `ssh`."""

    def __init__(self, argv: list[str]) -> None:
        super().__init__()
        with self._far_end as end:
            try:
                # In its own session Ctrl-C does not reach it, so the owner can end the run in order.
                self._process = subprocess.Popen(
                    argv, stdin=end.fileno(), stdout=end.fileno(), stderr=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                self.sock.close()
                raise Error(f"cannot start {argv[0]}: {error.strerror}") from None
        threading.Thread(target=self._watch, name="pyqs-pipe", daemon=True).start()

    def _watch(self) -> None:
        reader = threading.Thread(target=self._read_stderr, name="pyqs-stderr", daemon=True)
        reader.start()
        status = self._process.wait()
        reader.join(0.5)  # a proxy or a shared connection may keep standard error open
        self._end(status)

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stderr:
            while data := os.read(stderr.fileno(), 65536):
                self.on_stderr(data)

    def _abort(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM)  # with the `ssh` to a jump host
