"""Paths that last as long as the running task."""

import contextlib
import errno
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from pyqs.client.scope import get_scope
from pyqs.files.disk import Disk
from pyqs.files.names import check_name
from pyqs.files.trees import explained


class Temporary:
    """They lie in the worker's scratch folder, which its supervisor removes if the worker is killed."""

    @staticmethod
    def file(name: str | None = None) -> Path:
        """A path at which nothing is yet, alone in its folder."""
        get_scope("Temporary.file")
        name = "file" if name is None else check_name(os.fspath(name))
        return Temporary.directory() / name

    @staticmethod
    def directory() -> Path:
        """A new, empty folder."""
        scope, disk = get_scope("Temporary.directory"), Disk()
        with explained(f"cannot make a folder in {disk.describe(scope.scratch)}"):
            os.makedirs(scope.scratch, 0o700, exist_ok=True)
            holder = tempfile.mkdtemp(dir=scope.scratch)
            scope.on_end.append(partial(_remove, holder, _current_folder()))
            # The holder keeps it private. This one has the same name in every attempt, and the usual permissions.
            folder = Path(holder, "folder")
            folder.mkdir()
        return folder


def _remove(holder: str, earlier_folder: str, succeeded: bool) -> None:
    if not succeeded:
        _name_the_disk(sys.exception(), os.path.dirname(holder))
    Disk().remove_if_possible(holder)
    if not _current_folder():  # the task had moved in there, and the worker's next tasks would be nowhere
        with contextlib.suppress(OSError):
            os.chdir(earlier_folder)


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _name_the_disk(error: BaseException | None, scratch: str) -> None:
    """A write that fails names no file."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        note = f"The task's Temporary files are in {Disk().describe(scratch)}; the node's TMPDIR chooses that place."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
