"""Who was given which name, kept so that a task that runs again after `--resume` leaves no duplicate."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

from pyqs import config
from pyqs.files import trees
from pyqs.files.names import Event

_KEPT_SECONDS = 30 * 24 * 3600


class NameLog:
    """With no journal there is no resuming, and nothing is kept."""

    def __init__(self, journal: str | None, directory: Path) -> None:
        self._path = None
        if journal:
            with trees.explained("cannot keep the names of files in the state directory"):
                folder = config.directory("state", "file-names")
                self._path = folder / f"{trees.fingerprint((journal, str(directory)))}.v1.jsonl"
                self._path.touch()
                for log in folder.iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        if log.stat().st_mtime < time.time() - _KEPT_SECONDS:
                            log.unlink()

    def read(self) -> Iterator[Event]:
        for line in self._path.read_bytes().splitlines() if self._path else ():
            with contextlib.suppress(ValueError):  # a crash cut it short
                yield json.loads(line)

    def append(self, event: Event) -> None:
        if self._path:
            with trees.explained(f"cannot write {self._path}"), self._path.open("a") as file:
                file.write(f"\n{json.dumps(event)}")
