"""The server's state for files, and its disk work. One thread, which is not the loop's, does all of it."""

import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Any

from pyqs.errors import Error
from pyqs.files import lists, trees
from pyqs.files.delivery import Delivery
from pyqs.files.disk import Disk
from pyqs.files.name_log import NameLog
from pyqs.files.names import Register
from pyqs.wire.endpoint import Call, Methods

Sender = tuple[int, int, str]
"""(the run that the worker joined, the task's id, its key in the journal or "")."""


class Depot:
    def __init__(self, directory: Path, welcome: dict[str, Any], recalled: set[str]) -> None:
        self._directory, self._welcome, self._recalled = directory, welcome, recalled
        log = NameLog(welcome.get("journal"), directory)
        self._register = Register(log.read(), log.append)
        self._forebears: dict[str, list[str]] = {}  # senders of earlier runs, by key
        for label in self._register.senders():
            self._forebears.setdefault(label.partition(" ")[0], []).append(label)
        self._forebears.pop("", None)
        self._serial = 0
        self.deliveries: dict[int, dict[int, Delivery]] = {}  # by task id and serial
        self._delivered: set[int] = set()
        self.methods = Methods()
        self.methods.offer(self.enter, self.propose, self.note)
        self.methods.offer(self.open, self.begin, self.write, self.end, self.plan, self.read)

    # For a node that delivers by itself, to a storage host

    def enter(self, call: Call, sender: Sender) -> tuple[int, dict[str, str]]:
        """A serial number for this attempt, and the names that earlier ones were given."""
        if sender[0] != self._welcome["run"]:
            raise Error("the server was restarted while the task ran")
        self._serial = max(self._serial + 1, time.time_ns())  # by the clock, so that a restart does not set it back
        self._inherit(sender[2], _label(sender))
        return self._serial, self._register.held_by(_label(sender))

    def propose(self, call: Call, wanted: str) -> str:
        return self._register.propose(wanted)

    def note(self, call: Call, sender: Sender, what: str, wanted: str, name: str) -> None:
        self._register.note(_label(sender), what, wanted, name)

    # For a node that delivers through the server

    def open(self, call: Call, sender: Sender) -> int:
        serial, held = self.enter(call, sender)
        note = partial(self._register.note, _label(sender))
        delivery = Delivery(Disk(), str(self._directory), serial, held, self._register.propose, note)
        self.deliveries.setdefault(sender[1], {})[serial] = delivery
        return serial

    def begin(self, call: Call, task_id: int, serial: int, index: int, wanted: str) -> str:
        return self._delivery(task_id, serial).begin(index, wanted)

    def write(self, call: Call, task_id: int, serial: int, index: int, piece: trees.Piece) -> None:
        self._delivery(task_id, serial).write(index, piece)

    def end(self, call: Call, task_id: int, serial: int, complete: list[int] | None) -> None:
        if serial not in self._delivered:
            self._delivery(task_id, serial).end(complete)
            self._delivered.add(serial)
            # The drafts of earlier attempts have gone with this one's.
            if later := {other: delivery for other, delivery in self.deliveries.pop(task_id).items() if other > serial}:
                self.deliveries[task_id] = later

    def abandon(self, task_id: int) -> None:
        """Remove the drafts of a task that has ended with no word from its worker."""
        for delivery in self.deliveries.pop(task_id, {}).values():
            with contextlib.suppress(Error):
                delivery.end(None)

    def abandon_all(self) -> None:
        for task_id in list(self.deliveries):
            self.abandon(task_id)

    # For a node that fetches a FileList

    def plan(self, call: Call, list_id: str) -> list[trees.Cursor]:
        return trees.plan(lists.entries_of(list_id))

    def read(self, call: Call, list_id: str, cursor: trees.Cursor) -> trees.Piece:
        return trees.read_piece(lists.entries_of(list_id), cursor)

    def _delivery(self, task_id: int, serial: int) -> Delivery:
        if delivery := self.deliveries.get(task_id, {}).get(serial):
            return delivery
        raise Error("the server no longer waits for this task's files")

    def _inherit(self, key: str, heir: str) -> None:
        """Give a task the names that it had before a restart. Identical calls share a key, so not if one is done."""
        if self._forebears.get(key) and key not in self._recalled and not self._register.held_by(heir):
            forebear = self._forebears[key].pop()
            for name, wanted in self._register.held_by(forebear).items():
                self._register.note(forebear, "release", wanted, name)
                self._register.note(heir, "hold", wanted, name)


def _label(sender: Sender) -> str:
    run, task_id, key = sender
    return f"{key} {run} {task_id}"
