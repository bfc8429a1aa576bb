"""Paths that last as long as the running task."""

import os
import tempfile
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
            scope.on_end.append(lambda _: disk.remove_if_possible(holder))
            # The holder keeps it private. This one has the same name in every attempt, and the usual permissions.
            folder = Path(holder, "folder")
            folder.mkdir()
        return folder
