"""One protocol's listener, connections and journal, on the server's event loop."""

import logging
import sqlite3
from pathlib import Path
from typing import Any

from pyqs.gateways.broker import Broker
from pyqs.gateways.connection import Connection, Switchboard
from pyqs.gateways.session import OpenSession
from pyqs.gateways.store import JobStore
from pyqs.journal.database import explain
from pyqs.wire.acl import AccessList
from pyqs.wire.address import Address
from pyqs.wire.loop import Loop, Timer
from pyqs.wire.stream import Listener

log = logging.getLogger("pyqs")

_RETRY_SECONDS = _CHECKPOINT_SECONDS = 1.0


class Gateway:
    """Replies wait for the end of the loop's turn, when one commit covers every connection's changes.

    Make it, open its journal and close it on the loop's thread.
    """

    def __init__(
        self,
        loop: Loop,
        broker: Broker[Any, Any],
        open_session: OpenSession,
        address: Address,
        acl: AccessList | None,
    ) -> None:
        self.broker, self._loop = broker, loop
        self._board = board = Switchboard()
        self._store: JobStore | None = None
        self._checkpoint_interval = _CHECKPOINT_SECONDS
        self._checkpoint_timer: Timer | None = None
        self._retry_at = 0.0
        self._listener = Listener(loop, address, lambda s: Connection(s, open_session, board), acl=acl)
        self.address = self._listener.address
        loop.after_turn.insert(0, self._end_turn)  # so that `pyqs-manage` too is answered after the commit

    def open_journal(self, path: Path, sync_interval: float) -> None:
        try:
            self._store = JobStore(path, self.broker, sync_each_commit=not sync_interval)
        except sqlite3.Error as error:
            raise explain(error, path) from None
        self._checkpoint_interval = sync_interval or _CHECKPOINT_SECONDS
        self.broker.journalled = True

    def close(self) -> None:
        self._listener.close()
        self._end_turn()
        self._loop.after_turn.remove(self._end_turn)
        # Nothing is written from here on, so a worker that we hang up on is not counted as lost.
        for connection in list(self._board.open):
            connection.stream.close()
        if self._checkpoint_timer:
            self._checkpoint_timer.cancel()
        if self._store:
            self._store.close()

    def _end_turn(self) -> None:
        if self.broker.changed:
            if self._store:
                self._commit(self._store)
            else:
                self.broker.changed.clear()
        if replying := self._board.replying:
            for connection in replying:
                connection.flush()
            replying.clear()

    def _commit(self, store: JobStore) -> None:
        broker, loop = self.broker, self._loop
        if loop.now < self._retry_at:
            return
        try:
            store.commit()
        except sqlite3.Error as error:
            self._commit_failed(store, error)
            return
        if broker.journal_failing:
            broker.journal_failing = False
            log.warning("the journal %s can be written again", store.path)
        if not self._checkpoint_timer:
            self._checkpoint_timer = loop.call_later(self._checkpoint_interval, lambda: self._checkpoint(store))

    def _commit_failed(self, store: JobStore, error: sqlite3.Error) -> None:
        """New jobs are refused until a commit succeeds. Workers carry on, since that is what frees space."""
        self._retry_at = self._loop.now + _RETRY_SECONDS
        self._loop.call_at(self._retry_at, lambda: None)
        if not self.broker.journal_failing:
            self.broker.journal_failing = True
            log.error("cannot write the journal %s (%s); new jobs are refused until it can be", store.path, error)
            for connection in list(self._board.replying):  # their replies may promise what is not on disk
                connection.stream.close()

    def _checkpoint(self, store: JobStore) -> None:
        self._checkpoint_timer = None
        try:
            store.checkpoint()
        except sqlite3.Error as error:
            log.error("cannot sync the journal %s: %s", store.path, error)
