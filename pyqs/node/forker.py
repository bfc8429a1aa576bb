"""A small process that forks the workers and sees to their end.

A fork costs a millisecond where a new interpreter costs fifty, but only a process with no threads can
fork safely, and the supervisor has threads. The forker also outlives a killed supervisor for long
enough to end the workers and tell the server.
"""

import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from typing import NoReturn

from pyqs.node.signals import kill_family

SPAWN, KILL, QUIT = range(3)
ENDED, STOPPED, CONTINUED = range(3)

_MESSAGE = struct.Struct("iii")

Work = Callable[[int, list[int]], int]
"""A worker's whole life: given its number and the descriptors from `spawn`, it returns its exit status."""


class Forker:
    """The supervisor's handle. When `fd` is readable, `news` has something to say."""

    def __init__(self, work: Work, on_orphaned: Callable[[], object], keep: set[int]) -> None:
        self._sock, theirs = socket.socketpair()
        self.fd = self._sock.fileno()
        gc.freeze()  # the collector would otherwise touch, and so copy, every page that the workers share
        self._pid = os.fork()
        if self._pid == 0:
            _run_and_exit(lambda: _serve(theirs, work, on_orphaned, keep))
        theirs.close()

    def spawn(self, number: int, fds: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # `news` will tell
            socket.send_fds(self._sock, [_MESSAGE.pack(SPAWN, number, 0)], fds)

    def kill(self, number: int) -> None:
        with contextlib.suppress(ConnectionError):
            self._sock.sendall(_MESSAGE.pack(KILL, number, 0))

    def news(self) -> tuple[int, int, int] | None:
        """(event, worker number, exit status), or None if the forker has been killed, and its workers with it."""
        with contextlib.suppress(ConnectionError):
            if message := self._sock.recv(_MESSAGE.size, socket.MSG_WAITALL):
                return _MESSAGE.unpack(message)
        return None

    def close(self) -> None:
        with contextlib.suppress(ConnectionError), self._sock:
            self._sock.sendall(_MESSAGE.pack(QUIT, 0, 0))
            while self.news():
                pass
        os.waitpid(self._pid, 0)


def open_fds() -> set[int]:
    listed = {int(name) for name in os.listdir("/dev/fd")}
    return {fd for fd in listed if os.path.exists(f"/dev/fd/{fd}")}  # less the one that listed them


def _serve(sock: socket.socket, work: Work, on_orphaned: Callable[[], object], keep: set[int]) -> int:
    os.setpgid(0, 0)  # so that a kill of the node's process group leaves somebody to clean up
    inherited = (open_fds() - keep - {sock.fileno()}) | {0}
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in inherited:
        os.dup2(nothing, fd)  # not closed: objects that own these numbers may yet close them
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, signal.SIG_IGN)
    workers: dict[int, tuple[int, int]] = {}  # pid to (number, our end of its lifeline)
    order = None
    with contextlib.suppress(ConnectionError):
        while order != QUIT:
            if sock.fileno() not in select.select([sock.fileno(), woken], [], [])[0]:
                os.read(woken, 4096)
                _reap(sock, workers)
                continue
            message, fds, _, _ = socket.recv_fds(sock, _MESSAGE.size, 8)
            if not message:
                break
            order, number, _ = _MESSAGE.unpack(message)
            if order == SPAWN:
                _fork(workers, number, fds, work, [sock.fileno(), woken, wake])
            for pid in [pid for pid in workers if order == KILL and workers[pid][0] == number]:
                kill_family(pid)
    for pid in workers:
        kill_family(pid)
    for pid in workers:
        os.waitpid(pid, 0)
    if order != QUIT:
        on_orphaned()
    return 0


def _fork(workers: dict[int, tuple[int, int]], number: int, fds: list[int], work: Work, private: list[int]) -> None:
    lifeline, our_end = os.pipe()

    def be_worker() -> int:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for fd in [*private, our_end, *(end for _, end in workers.values())]:
            os.close(fd)
        for name in signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP:
            signal.signal(name, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _die_with(lifeline)
        return work(number, fds)

    pid = os.fork()
    if pid == 0:
        _run_and_exit(be_worker)
    workers[pid] = number, our_end
    for fd in [lifeline, *fds]:
        os.close(fd)


def _die_with(lifeline: int) -> None:
    """Have the kernel kill our process group when the pipe closes. That works even under a held GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        poll = select.poll()
        poll.register(lifeline)
        if poll.poll(0):  # it had closed already
            os._exit(1)


def _reap(sock: socket.socket, workers: dict[int, tuple[int, int]]) -> None:
    while workers:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not pid:
            return
        if os.WIFCONTINUED(status) or os.WIFSTOPPED(status):
            sock.sendall(_MESSAGE.pack(STOPPED if os.WIFSTOPPED(status) else CONTINUED, workers[pid][0], 0))
            continue
        number, lifeline = workers.pop(pid)
        os.close(lifeline)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # what its tasks had started
        sock.sendall(_MESSAGE.pack(ENDED, number, os.waitstatus_to_exitcode(status)))


def _run_and_exit(life: Callable[[], int]) -> NoReturn:
    status = 1
    try:
        status = life()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
