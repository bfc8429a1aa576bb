"""The journals of one definition: one file for each run that was started afresh."""

import hashlib
import logging
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from pyqs import config
from pyqs.errors import Error, UsageError
from pyqs.journal.database import JournalBusy
from pyqs.journal.tasks import SUFFIX, TaskJournal

log = logging.getLogger("pyqs")


def default_folder() -> Path:
    return config.directory("state", "journals")


class Shelf:
    """`place` is a folder, or one journal in it, which is then the one to resume."""

    def __init__(self, place: str | None, files: Sequence[str], arguments: Sequence[str]) -> None:
        path = Path(place).absolute() if place else default_folder()
        self._chosen = path if path.suffix == SUFFIX and path.is_file() else None
        self._folder = path.parent if self._chosen else path
        # Relative paths, in arguments or in tasks, mean other files in another directory.
        command, directory = shlex.join([*map(os.path.realpath, files), "--", *arguments]), os.getcwd()
        self._circumstances = {"definition and arguments": command, "working directory": directory}
        self._prefix, self._ending = f"{Path(files[0]).stem}-{_tag(command)}-", f"-{_tag(directory)}{SUFFIX}"

    def start_afresh(self) -> TaskJournal:
        for path, state in self._survey():
            if state == "unfinished":
                how = f"--resume --journal {shlex.quote(str(path))}"
                log.warning("starting afresh; the journal of an unfinished run is kept, and %s continues it", how)
            elif state == "empty":
                remove(path)
            elif state not in ("finished", "busy"):
                log.warning("%s", state)
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now := time.time())) + f"{now % 1:.6f}"[1:]
        journal = TaskJournal(self._folder / f"{self._prefix}{stamp}{self._ending}")
        for name, value in self._circumstances.items():
            journal.set_fact(name, ascii(value))
        return journal

    def resume(self, force: bool) -> TaskJournal:
        """The latest journal that holds anything, loaded. Those made in this directory come first."""
        candidates = sorted(self._journals(), key=lambda path: path.name.endswith(self._ending))
        for path in [self._chosen] if self._chosen else reversed(candidates):
            journal = TaskJournal(path)
            try:
                if journal.is_empty() and not journal.fact("lineage"):
                    journal.close()
                    continue
                if not force:
                    self._check(journal)
                log.warning("resuming with %s finished tasks from %s", f"{journal.load():,}", path)
            except BaseException:
                journal.close()
                raise
            return journal
        log.warning("there is no journal of this definition with these arguments; starting afresh")
        return self.start_afresh()

    def keep_only(self, finished: Path) -> None:
        """Of finished runs, only the latest is kept."""
        for path, state in self._survey():
            if state == "finished" and path != finished:
                remove(path)

    def _check(self, journal: TaskJournal) -> None:
        for name, value in self._circumstances.items():
            if (before := journal.fact(name)) != ascii(value):
                raise refusal(f"the journal's run had the {name} {before}, and this one has {value!a}")
        if changed := journal.changed_code():
            raise refusal(f"the code has changed: {', '.join(changed)}")

    def _journals(self) -> list[Path]:
        return sorted(path for path in self._folder.glob(f"*{SUFFIX}") if path.name.startswith(self._prefix))

    def _survey(self) -> list[tuple[Path, str]]:
        """Each journal with "finished", "unfinished", "empty", "busy", or what is wrong with it."""
        return [(path, _state_of(path)) for path in self._journals()]


def refusal(reason: str) -> UsageError:
    return UsageError(
        f"cannot resume, since {reason}\n"
        "add --force to keep the finished results all the same, or leave out --resume to start afresh"
    )


def _tag(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _state_of(path: Path) -> str:
    try:
        journal = TaskJournal(path)
        try:
            return "finished" if journal.fact("finished") else "empty" if journal.is_empty() else "unfinished"
        finally:
            journal.close()
    except JournalBusy:
        return "busy"
    except Error as error:
        return str(error)


def remove(path: Path) -> None:
    for file in path, path.with_name(f"{path.name}-wal"):
        file.unlink(missing_ok=True)
