"""A session with a server in another process: one thread posts, and one polls."""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from pyqs.errors import Error, Unreachable
from pyqs.wire import freight
from pyqs.wire.address import Address
from pyqs.wire.blobs import Blob
from pyqs.wire.channel import Channel
from pyqs.wire.identity import identity
from pyqs.wire.link import Link
from pyqs.wire.redial import Redialler
from pyqs.wire.session import Request

_GOODBYE_SECONDS = 1


class RemoteLink(Link):
    def __init__(
        self,
        address: Address,
        key: str | None,
        patience: float,
        on_trouble: Callable[[Unreachable], object] = lambda error: None,
    ) -> None:
        super().__init__()
        self._name = os.urandom(16).hex()
        self._patience = patience
        self._posts = Redialler(address, key, patience)
        self._polls = Redialler(address, key, patience, on_trouble=on_trouble)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._sender = threading.Thread(target=self._until_lost, args=[self._post], name="pyqs-post", daemon=True)
        self._closing = False
        self._ended = threading.Lock()

    def open(self, *, wait: bool) -> None:
        """Start the session. With `wait`, a server that is not up yet gets all our patience."""
        self._polls.patience = self._patience if wait else 0
        self._polls.call("open", self._name, identity())
        self._polls.patience = self._patience
        self._sender.start()
        threading.Thread(target=self._until_lost, args=[self._poll], name="pyqs-poll", daemon=True).start()

    def close(self, reason: str = "left") -> None:
        self.tell("goodbye", reason)
        self._closing = True
        self._wake_sender()
        if self._sender.is_alive():
            self._sender.join(_GOODBYE_SECONDS)
        self._end(Unreachable("the link has been closed"))

    def _wake_sender(self) -> None:
        self._bell.put(None)

    def _until_lost(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Error as error:
            self._end(error)

    def _end(self, error: Error) -> None:
        if self._ended.acquire(blocking=False):
            self._posts.close()
            self._polls.close()
            self._fail_questions(error)
            self._wake_sender()
            if not self._closing:
                self.on_notice(("lost", error), ())

    def _post(self) -> None:
        sent = 0
        while not self.error and (self._outgoing or not self._closing):
            if not self._outgoing:
                self._sender_is_awake = False
                if not self._outgoing:
                    self._bell.get()
                continue
            requests, blobs = self._next_batch()
            self._posts.attempt(partial(self._post_batch, sent, requests, blobs))
            sent += len(requests)
            del requests, blobs

    def _post_batch(self, first: int, requests: list[Request], blobs: list[Blob], channel: Channel) -> None:
        freight.upload(channel.call, blobs)
        channel.call("post", self._name, first, requests)

    def _poll(self) -> None:
        received = 0
        while True:
            for notice, refs in self._polls.call("poll", self._name, received):
                self._receive(notice, tuple(freight.download(self._polls.call, ref) for ref in refs))
                received += 1
