"""A task that runs a program."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any

from pyqs.errors import UsageError
from pyqs.files import Transfer
from pyqs.task import Task


class CommandTask(Task):
    """Runs a program: a list is an argv, a string goes to the shell. A non-zero status is a failure."""

    __slots__ = ()

    def __init__(
        self,
        command: str | Sequence[object],
        *,
        transfer: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        compress: bool = False,
        **options: Any,
    ) -> None:
        if not command:
            raise UsageError("a CommandTask needs a command")
        words = command if isinstance(command, str) else [str(word) for word in command]
        paths = [transfer] if isinstance(transfer, str | os.PathLike) else transfer
        options.setdefault("note", words if isinstance(words, str) else " ".join(words))
        super().__init__(run_command, args=(words, [os.fspath(path) for path in paths], compress), **options)


def run_command(command: str | list[str], transfer: list[str], compress: bool) -> object:
    shell = isinstance(command, str)
    finished = subprocess.run(command, shell=shell, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        error = subprocess.CalledProcessError(finished.returncode, command, finished.stdout, finished.stderr)
        if finished.stderr:
            error.add_note(f"Its standard error ends:\n{finished.stderr[-2000:].rstrip()}")
        raise error
    # A name that is taken gets a number, so the hook has to be told which files are this task's.
    vars(finished)["transferred"] = [Transfer.enqueue(path, compress=compress) for path in transfer]
    return finished
