"""Looking into the journal of a run that has ended."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pyqs.errors import UsageError
from pyqs.journal.shelf import default_folder
from pyqs.journal.tasks import SUFFIX, TaskJournal
from pyqs.packing import parcel
from pyqs.packing.worlds import Worlds
from pyqs.wire.blobs import Cargo

_PAGE = 10_000


def find_journal(place: str | os.PathLike[str] | None) -> Path:
    """That file, or the latest journal in that folder, or the user's latest."""
    path = Path(place) if place else default_folder()
    if path.is_file():
        return path
    if not (journals := list(path.glob(f"*{SUFFIX}"))):
        raise UsageError(f"there is no journal in {path}; give the folder that was given to --journal")
    return max(journals, key=lambda journal: journal.stat().st_mtime_ns)


def history(path: Path) -> Iterator[dict[str, Any]]:
    with closing(TaskJournal(path)) as journal:
        rows, last = journal.history(0, _PAGE)
        while rows:
            yield from rows
            rows, last = journal.history(last, _PAGE)


def failed_call(path: Path, number: int) -> tuple[bytes, Cargo] | None:
    with closing(TaskJournal(path)) as journal:
        return journal.failed_call(number)


def load_call(data: bytes, cargo: Cargo) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """This puts the task's code, as it was then, in place in the current process."""
    fetch = dict(zip(cargo.refs, cargo.blobs, strict=True)).__getitem__
    Worlds(fetch).enter(cargo.refs[0])
    function, args, kwargs = parcel.load(data, fetch)
    return function, args, kwargs or {}
