"""A node's copies of `FileList`s, which its workers share through file locks.

A copy's folder is called `LIST-STATE`. The state is a fingerprint of the copy, so one that a task
has altered is not used again. A worker holds a shared lock on the folder while its task runs.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator

from pyqs.client.scope import Scope
from pyqs.errors import Error
from pyqs.files import lanes, trees
from pyqs.files.disk import Disk
from pyqs.files.temporary import Temporary

_COPIES_KEPT = 256
_SHARE_OF_DISK = 0.25

_in_use: dict[str, str] = {}


def copy_of(list_id: str, scope: Scope) -> str:
    """The folder of a copy that stays until the running task ends."""
    with lanes.turn:
        if list_id not in _in_use:
            cache = os.path.join(scope.node_scratch, "file-lists")
            with trees.explained(f"cannot copy a FileList to {Disk().describe(cache)}"):
                os.makedirs(cache, exist_ok=True)
                with _locked(os.path.join(cache, f".{list_id[:2]}")):  # the others wait for the one that fetches
                    _in_use[list_id], lock = _find(list_id, cache) or _fetch(list_id, cache, scope)
            # What an initializer has asked for stays for as long as its worker, which may have kept the paths.
            if scope.task:
                scope.on_end.append(lambda _: _release(list_id, lock))
        return _in_use[list_id]


def _release(list_id: str, lock: int) -> None:
    del _in_use[list_id]
    os.close(lock)


def _find(list_id: str, cache: str) -> tuple[str, int] | None:
    for folder in glob.glob(f"{glob.escape(cache)}/{list_id}-*"):
        with contextlib.suppress(OSError, Error), contextlib.ExitStack() as unless_intact:
            lock = _lock(folder, fcntl.LOCK_SH)
            unless_intact.callback(os.close, lock)
            if folder.endswith(_state(folder)):
                os.utime(folder)
                unless_intact.pop_all()
                return folder, lock
    return None


def _fetch(list_id: str, cache: str, scope: Scope) -> tuple[str, int]:
    _trim(cache)
    draft, disk = str(Temporary.directory()), Disk()

    def fetch_piece(ask: lanes.Ask, cursor: trees.Cursor) -> None:
        for part in trees.parts_of(ask("read", list_id, cursor)):
            disk.write(draft, part)

    lanes.move(scope, lanes.asker(scope)("plan", list_id), fetch_piece)
    for entry in trees.survey(draft, ""):
        if stat.S_ISREG(entry.mode):
            os.chmod(entry.source, entry.mode & 0o555)
    folder = os.path.join(cache, f"{list_id}-{os.urandom(4).hex()}-{_state(draft)}")
    lock = _lock(draft, fcntl.LOCK_SH)
    os.rename(draft, folder)
    return folder, lock


def _state(folder: str) -> str:
    return trees.fingerprint([entry[1:] for entry in trees.survey(folder, "")])


def _trim(cache: str) -> None:
    """Remove the copies that have been unused for longest, until the rest are few and small enough."""
    copies = []
    for folder in glob.glob(f"{glob.escape(cache)}/*"):
        with contextlib.suppress(OSError, Error):  # another worker is removing it
            copies.append((os.stat(folder).st_mtime, folder, sum(entry.size for entry in trees.survey(folder, ""))))
    count, total = len(copies), sum(size for *_, size in copies)
    allowed = _SHARE_OF_DISK * (shutil.disk_usage(cache).free + total)
    for _, folder, size in sorted(copies):
        if count < _COPIES_KEPT and total <= allowed:
            return
        with contextlib.suppress(OSError):  # it is in use
            lock = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Disk().remove_if_possible(folder)
            os.close(lock)
            count, total = count - 1, total - size


def _lock(folder: str, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
