"""The other nodes that this user has on this host, which take turns to fetch what they all need."""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import TextIO

SCRATCH_PREFIX = "pyqs-node-"

_STALLED_SECONDS = 10


def other_nodes(node_scratch: str) -> list[str]:
    """The scratch folders of this user's other nodes on this host, if they have the same TMPDIR."""
    parent = os.path.dirname(node_scratch)
    try:
        return [folder for folder in _scratch_folders(parent, os.stat(parent).st_mtime_ns) if folder != node_scratch]
    except OSError:
        return []


@functools.lru_cache(maxsize=1)
def _scratch_folders(parent: str, _modified: int) -> list[str]:
    folders = []
    for path in (os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(SCRATCH_PREFIX)):
        with contextlib.suppress(OSError):
            if os.lstat(path).st_uid == os.geteuid():
                folders.append(path)
    return folders


@contextlib.contextmanager
def turn_on_host(node_scratch: str, name: str) -> Iterator[Callable[[], None]]:
    """Wait while another node fetches `name`. Yields what to call after each piece, or others stop waiting.

    Each node makes a file and then locks, in one order, all that it sees. Of any two, one sees the other's.
    A node writes in no folder but its own, so nothing is left when the last has gone.
    """
    held: list[TextIO] = []

    def show_progress() -> None:
        for file in held:
            os.utime(file.fileno())

    with contextlib.ExitStack() as stack:
        own = os.path.join(node_scratch, f"turn-{name}")
        open(own, "w").close()
        stack.callback(os.unlink, own)
        for folder in sorted([node_scratch, *other_nodes(node_scratch)]):
            with contextlib.suppress(OSError):
                file = stack.enter_context(open(os.path.join(folder, f"turn-{name}")))
                while not (is_ours := _try_to_lock(file)) and _age(file) < _STALLED_SECONDS:
                    show_progress()
                    time.sleep(0.01)
                if is_ours:
                    held.append(file)
        yield show_progress


def _try_to_lock(file: TextIO) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _age(file: TextIO) -> float:
    return abs(time.time() - os.fstat(file.fileno()).st_mtime)
