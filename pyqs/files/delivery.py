"""How one attempt at a task puts its files into the file directory: whole, or not at all.

A name is claimed by making a hidden folder for it, which keeps out other servers on the same directory
too. Each attempt writes its draft in there, and renames it into place when the task has succeeded.
"""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from pyqs.errors import Error
from pyqs.files import names, trees
from pyqs.files.disk import Disk

DRAFT = "draft"
"""The path that pieces give to the file or folder that is sent."""


class Delivery:
    """`serial` is higher for each later attempt, and `held` has the names that earlier ones were given.

    `propose` and `note` reach the server's `names.Register`.
    """

    def __init__(
        self,
        disk: Disk,
        directory: str,
        serial: int,
        held: dict[str, str],
        propose: Callable[[str], str],
        note: Callable[[str, str, str], object],
    ) -> None:
        self._disk, self._directory, self._serial = disk, directory, serial
        self._held, self._propose, self._note = held, propose, note
        self._given: dict[int, tuple[str, str]] = {}  # (name given, name wanted)
        self._unused: dict[str, list[str]] = {}
        for name, wanted in reversed(held.items()):
            self._unused.setdefault(wanted, []).append(name)

    def begin(self, index: int, wanted: str) -> str:
        """The name that this attempt's file number `index` will have."""
        if index not in self._given:
            names.check_name(wanted)
            with self._explained():
                self._disk.make_folders(self._directory)
                name = self._unused[wanted].pop() if self._unused.get(wanted) else self._claim_new(wanted)
                self._given[index] = name, wanted
                self._disk.make_folders(self._workplace(name))
        return self._given[index][0]

    def send(self, index: int, entries: list[trees.Entry]) -> None:
        for cursor in trees.plan(entries):
            self.write(index, trees.read_piece(entries, cursor))

    def write(self, index: int, piece: trees.Piece) -> None:
        with self._explained():
            for part in trees.parts_of(piece):
                self._disk.write(self._workplace(self._given[index][0]), part)

    def end(self, complete: list[int] | None) -> None:
        """Put those files in place of all that earlier attempts sent. None means that the task has failed."""
        disk = self._disk
        ready = {self._given[index][0] for index in complete or ()}
        with self._explained():
            for name, wanted in (dict(self._given.values()) | self._held).items():
                if complete is not None and name in self._held:
                    self._set_aside(name)
                if name in ready:
                    if disk.exists(self._path(name)):
                        raise Error(f"{disk.describe(self._path(name))} was made while the task ran; not replacing it")
                    disk.rename(os.path.join(self._workplace(name), DRAFT), self._path(name))
                if self._sweep(name) and name not in ready and not self._is_in_use(name):
                    self._note("release", wanted, name)

    def _claim_new(self, wanted: str) -> str:
        while True:
            name = self._propose(wanted)
            if self._disk.try_to_make(self._claim(name)):
                if not self._is_in_use(name):
                    self._note("hold", wanted, name)
                    return name
                self._disk.remove_empty(self._claim(name))

    def _is_in_use(self, name: str) -> bool:
        return any(self._disk.exists(self._path(form)) for form in {name, names.unpacked(name)})

    def _set_aside(self, name: str) -> None:
        """Take away, in one step, what an earlier attempt put there."""
        for form in {name, names.unpacked(name)}:
            if self._disk.exists(self._path(form)):
                self._disk.make_folders(self._workplace(name))
                self._disk.rename(self._path(form), os.path.join(self._workplace(name), f"old-{len(form)}"))

    def _sweep(self, name: str) -> bool:
        """Remove this attempt's draft and those of earlier ones. False if a later attempt is at work."""
        claim = self._claim(name)
        with contextlib.suppress(FileNotFoundError):
            serials = self._disk.list(claim)
            if any(int(serial) > self._serial for serial in serials if serial.isdigit()):
                self._disk.remove_if_possible(self._workplace(name))
                return False
            self._disk.remove_if_possible(claim)
        return True

    def _path(self, name: str) -> str:
        return os.path.join(self._directory, name)

    def _claim(self, name: str) -> str:
        return self._path(names.HIDDEN + trees.fingerprint(names.family(name)))

    def _workplace(self, name: str) -> str:
        return os.path.join(self._claim(name), str(self._serial))

    def _explained(self) -> AbstractContextManager[None]:
        return trees.explained(f"cannot write in {self._disk.describe(self._directory)}")
