"""The server's side of file transfers: it passes each call to a thread that may wait for the disk."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from pyqs.errors import Error, UsageError
from pyqs.wire.endpoint import LATER, Call, Methods
from pyqs.wire.loop import Loop

if TYPE_CHECKING:
    from pyqs.files.depot import Depot

DEFAULT_DIRECTORY = "pyqs_files"


class FileDesk:
    """With `storage`, which is (host, user or None), nodes put their files in `directory` on that host."""

    def __init__(
        self,
        loop: Loop,
        methods: Methods,
        welcome: dict[str, Any],
        directory: Path | None,
        storage: tuple[str, str | None] | None = None,
    ) -> None:
        self._loop, self._welcome = loop, welcome
        directory = directory or Path(DEFAULT_DIRECTORY)
        self.directory = directory if storage else directory.expanduser().absolute()
        if not storage and self.directory.is_file():
            raise UsageError(f"the file directory {self.directory} is a file; name a folder")
        if storage:
            welcome["storage"] = (*storage, str(directory))
            welcome["needs_modules"] = [*welcome.get("needs_modules", ()), "paramiko"]
        self._depot: Depot | None = None
        self._recalled: set[str] = set()  # the keys of results that came from the journal
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="pyqs-files", daemon=True)
        methods.offer(self.ask_depot)

    def ask_depot(self, call: Call, method: str, *args: Any) -> object:
        if not self._depot:
            from pyqs.files.depot import Depot

            self._depot = Depot(self.directory, self._welcome, self._recalled)
            self._thread.start()
        self._jobs.put(partial(self._depot.methods.invoke, _CallOnThread(call, self._loop), method, args))
        return LATER

    def tasks_ended(self, ended: list[Any]) -> None:
        """For `Hub.before_delivery`. A worker that was killed cannot take back its unfinished files."""
        for outcome in ended:
            if outcome.worker is None and outcome.entry.key:
                self._recalled.add(outcome.entry.key.hex())
            if self._depot and outcome.entry.id in self._depot.deliveries:
                self._jobs.put(partial(self._depot.abandon, outcome.entry.id))

    def close(self) -> None:
        if self._depot:
            self._jobs.put(self._depot.abandon_all)
            self._jobs.put(None)
            self._thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


class _CallOnThread(Call):
    """Only the loop's thread may answer a call."""

    def __init__(self, call: Call, loop: Loop) -> None:
        self._call, self._loop = call, loop

    def reply(self, value: Any, cargo: object = ()) -> None:
        self._loop.post(self._call.reply, value)

    def fail(self, error: Error) -> None:
        self._loop.post(self._call.fail, error)
