"""Keeps a journal in step with a hub: outcomes go in before anybody hears of them, and come back on resume."""

import time
from collections.abc import Callable
from typing import Any

from pyqs.errors import Error
from pyqs.journal.tasks import Row, TaskJournal
from pyqs.packing.user_code import user_code
from pyqs.server.hub import Hub
from pyqs.server.records import NO_TROUBLES, Ended, Owner, TaskEntry
from pyqs.space.queue import BURIED
from pyqs.wire.blobs import NO_CARGO, Cargo
from pyqs.wire.endpoint import Call
from pyqs.wire.messages import OWNER_SHIFT, Refs, Submission

SYNC_SECONDS = 1.0


class JournalDesk:
    """It journals the first owner's tasks: the definition's, or the `Cluster`'s. Make it on the hub's thread."""

    def __init__(
        self, hub: Hub, journal: TaskJournal, on_error: Callable[[Error], object], sync_seconds: float = SYNC_SECONDS
    ) -> None:
        self._hub, self._journal, self._on_error, self._sync_seconds = hub, journal, on_error, sync_seconds
        self._sync_is_due = False
        self.is_broken = False
        if not sync_seconds:
            journal.sync_every_commit()
        hub.welcome["journal"] = journal.lineage()
        hub.before_delivery.append(lambda ended: self._guarded(self._record, ended))
        hub.owners.on_submitted.append(self._submitted)
        hub.methods.offer(self.hand_over, self.journal_history, self.failed_call)

    def hand_over(self, call: Call, run: int, results: list[tuple[int, bytes, bytes, Refs]]) -> None:
        """What a worker finished for the server that this one resumes."""
        now = time.time()
        rows = [
            Row(run, number, key, "done", data, Cargo.find(refs), added=now, started=now, ended=now)
            for number, key, data, refs in results
        ]
        self._guarded(self._journal.adopt, rows)
        keys = {row.key for row in rows}
        tasks = self._hub.dispatcher.ledger.tasks.values()
        self._guarded(self._recall, [entry for entry in tasks if entry.key in keys and entry.state is not BURIED])

    def journal_history(self, call: Call, after: int, limit: int) -> tuple[list[dict[str, Any]], int]:
        return self._journal.history(after, limit)

    def failed_call(self, call: Call, number: int) -> tuple[bytes, dict[str, bytes]] | None:
        """For `pyqs-manage rerun`, which cannot open a journal that is in use."""
        found = self._journal.failed_call(number)
        return found and (found[0], {blob.id: bytes(blob.view) for blob in found[1].blobs})

    def close(self) -> None:
        self.is_broken = True
        self._journal.close()

    def _submitted(self, owner: Owner, submissions: list[Submission]) -> None:
        if owner.number == 0 and self._journal.has_more_to_recall:
            tasks = self._hub.dispatcher.ledger.tasks
            self._guarded(self._recall, [tasks[submission[0]] for submission in submissions])

    def _recall(self, entries: list[TaskEntry]) -> None:
        recalled = self._journal.recall(self._hub.welcome["run"], [(entry.id, entry.key) for entry in entries])
        for entry, found in zip(entries, recalled, strict=True):
            if found:
                self._hub.dispatcher.recall(entry, *found)

    def _record(self, ended: list[Ended]) -> None:
        run, now = self._hub.welcome["run"], time.time()
        shift = now - self._hub.loop.now
        rows = []
        for entry, data, cargo, failure, worker in ended:
            if entry.id >> OWNER_SHIFT or not (worker or failure):
                continue  # another owner's, or recalled
            state = "done"
            details: dict[str, Any] | None = None
            if failure:
                state = "cancelled" if failure.kind == "cancelled" else "failed"
                data, cargo = (entry.data, entry.cargo) if state == "failed" else (b"", NO_CARGO)
                details = {"error": failure.summary, "traceback": failure.traceback}
            if entry.troubles is not NO_TROUBLES:
                events = [(when + shift, host, what) for when, host, what in entry.troubles.events]
                details = {**(details or {}), "events": events}
            host = worker.node.host if worker else ""
            times = entry.added + shift, entry.leased + shift, now
            rows.append(Row(run, entry.id, entry.key, state, data, cargo, entry.note, host, *times, details))
        if rows:
            self._journal.note_code(user_code.files())
            self._journal.write(rows)
            if self._sync_seconds and not self._sync_is_due:
                self._sync_is_due = True
                self._hub.loop.call_later(self._sync_seconds, self._sync)

    def _sync(self) -> None:
        self._sync_is_due = False
        self._guarded(self._journal.sync)

    def _guarded(self, action: Callable[..., object], *args: Any) -> None:
        """After its first error the journal is left alone, with all that it held until then."""
        if not self.is_broken:
            try:
                action(*args)
            except Error as error:
                self.is_broken = True
                self._on_error(error)
