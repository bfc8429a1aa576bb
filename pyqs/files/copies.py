"""A node's copies of `FileList`s, which its workers share through file locks.

A copy's folder is called `NAME-STATE`. The state is a fingerprint of the copy, so one that a task
has altered is not used again. A worker holds a shared lock on the folder while its task runs.

If another node of the host has a copy, this node's is made of hard links to it, and outlives that node.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator

from pyqs.client.scope import Scope
from pyqs.errors import Error
from pyqs.files import lanes, trees
from pyqs.files.disk import Disk
from pyqs.files.temporary import Temporary
from pyqs.wire import siblings

_CACHE = "file-lists"
_COPIES_KEPT = 256
_SHARE_OF_DISK = 0.25

_in_use: dict[str, str] = {}


def copy_of(list_id: str, scope: Scope) -> str:
    """The folder of a copy that stays until the running task ends."""
    with lanes.turn:
        if list_id not in _in_use:
            cache = os.path.join(scope.node_scratch, _CACHE)
            name = trees.fingerprint((scope.welcome["run"], list_id))  # another server's files may only look alike
            with trees.explained(f"cannot copy a FileList to {Disk().describe(cache)}"):
                os.makedirs(cache, exist_ok=True)
                with _locked(os.path.join(cache, f".{name[:2]}")):  # the others wait for the one that fetches
                    _in_use[list_id], lock = _find(name, cache) or _make(name, list_id, cache, scope)
            # What an initializer has asked for stays for as long as its worker, which may have kept the paths.
            if scope.task:
                scope.on_end.append(lambda _: _release(list_id, lock))
        return _in_use[list_id]


def _release(list_id: str, lock: int) -> None:
    del _in_use[list_id]
    os.close(lock)


def _find(name: str, cache: str) -> tuple[str, int] | None:
    for folder in glob.glob(f"{glob.escape(cache)}/{name}-*"):
        with contextlib.suppress(OSError, Error), contextlib.ExitStack() as unless_intact:
            lock = _lock(folder, fcntl.LOCK_SH)
            unless_intact.callback(os.close, lock)
            if os.fstat(lock).st_uid == os.geteuid() and folder.endswith(_state(folder)):
                os.utime(folder)
                unless_intact.pop_all()
                return folder, lock
    return None


def _make(name: str, list_id: str, cache: str, scope: Scope) -> tuple[str, int]:
    _trim(cache)
    with siblings.turn_on_host(scope.node_scratch, name) as show_progress:
        draft = _borrow(name, scope) or _fetch(list_id, scope, show_progress)
        folder = os.path.join(cache, f"{name}-{os.urandom(4).hex()}-{_state(draft)}")
        lock = _lock(draft, fcntl.LOCK_SH)
        os.rename(draft, folder)
    return folder, lock


def _borrow(name: str, scope: Scope) -> str | None:
    for node in siblings.other_nodes(scope.node_scratch):
        if found := _find(name, os.path.join(node, _CACHE)):
            with contextlib.suppress(OSError, Error), contextlib.ExitStack() as stack:  # that node may end meanwhile
                stack.callback(os.close, found[1])
                draft = shutil.copytree(found[0], str(Temporary.directory()), copy_function=os.link, dirs_exist_ok=True)
                if found[0].endswith(_state(draft)):
                    return draft
    return None


def _fetch(list_id: str, scope: Scope, show_progress: Callable[[], None]) -> str:
    draft, disk = str(Temporary.directory()), Disk()

    def fetch_piece(ask: lanes.Ask, cursor: trees.Cursor) -> None:
        for part in trees.parts_of(ask("read", list_id, cursor)):
            disk.write(draft, part)
        show_progress()

    lanes.move(scope, lanes.asker(scope)("plan", list_id), fetch_piece)
    for entry in trees.survey(draft, ""):
        if stat.S_ISREG(entry.mode):
            os.chmod(entry.source, entry.mode & 0o555)
    return draft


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
