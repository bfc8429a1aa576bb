"""Files that go from the server to the nodes that ask for them."""

import os
import stat
import sys
from pathlib import Path
from typing import Any, Self

from pyqs.client.scope import find_scope
from pyqs.errors import UsageError
from pyqs.files import trees

_ELSEWHERE = (
    "a FileList must be made in the server's process: in a definition, or beside a Cluster. "
    "From pyqs.connect or a task, pass what the file holds as an argument"
)

_offered: dict[str, list[trees.Entry]] = {}
"""All that nodes may read from this process: what has been put in a task, by its fingerprint."""


def entries_of(list_id: str) -> list[trees.Entry]:
    if list_id not in _offered:
        raise UsageError(_ELSEWHERE)
    return _offered[list_id]


class FileList:
    """Files and folders for a task to read. `paths` are the originals here, and copies in a task."""

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
            raise UsageError("each argument of FileList is a path; for a list of them, write FileList(*paths)")
        self._originals = [Path(path).resolve() if Path(path).name == ".." else Path(path).absolute() for path in paths]
        folders: dict[Path, int] = {}  # files that are side by side stay so
        self._places = [f"{folders.setdefault(path.parent, len(folders))}/{path.name}" for path in self._originals]
        self._id: str | None = None  # set in the copy that a task gets
        self._survey()

    @property
    def paths(self) -> list[Path]:
        scope = find_scope()
        if self._id is None or scope is None:
            return list(self._originals)
        from pyqs.files.copies import copy_of

        folder = copy_of(self._id, scope)
        return [Path(folder, place) for place in self._places]

    def __repr__(self) -> str:
        return f"FileList({', '.join(repr(str(path)) for path in self._originals)})"

    def __copy__(self) -> Self:
        return self  # through `__getstate__`, a copy would stand for the files as they are now

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The files are looked at for every task, so that a change between two submits is seen."""
        if self._id:
            return vars(self)
        if "pyqs.server.hub" not in sys.modules:  # no server has run here; if another has, `entries_of` tells
            raise UsageError(_ELSEWHERE)
        entries = self._survey()
        list_id = trees.fingerprint(entries)
        _offered.setdefault(list_id, entries)
        return vars(self) | {"_id": list_id}

    def _survey(self) -> list[trees.Entry]:
        folders = sorted({place.partition("/")[0] for place in self._places})
        entries = [trees.Entry("", folder, stat.S_IFDIR | 0o700, 0, 0) for folder in folders]
        for original, place in dict(zip(self._originals, self._places, strict=True)).items():
            entries += trees.survey(str(original), place)
        return entries
