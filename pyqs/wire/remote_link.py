"""A session with a server in another process: one thread posts, one polls, and two haul large values.

Messages keep their order, except that no task and no outcome waits for a large value that it has no need of.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from pyqs.errors import Error, Unreachable
from pyqs.wire import freight
from pyqs.wire.address import Address
from pyqs.wire.blobs import Blob, size_of
from pyqs.wire.channel import Channel
from pyqs.wire.identity import identity
from pyqs.wire.link import Link
from pyqs.wire.messages import task_label
from pyqs.wire.pool import BULKY
from pyqs.wire.redial import Redialler
from pyqs.wire.session import Notice, Request

_GOODBYE_SECONDS = 1
_LIGHT_BYTES = 1024 * 1024  # the most that is uploaded in the way of other tasks
_NOTHING: Request = (0, "ping", ())  # keeps a request's place, since a repeated post is known by counting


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
        self._hauls = Redialler(address, key, patience)
        self._to_haul: deque[tuple[list[Request], list[Blob]]] = deque()  # the first is on its way
        self._haul_bell: SimpleQueue[None] = SimpleQueue()
        self._downloads = Redialler(address, key, patience)
        self._to_download: SimpleQueue[tuple[Notice, list[str]] | None] = SimpleQueue()
        self._downloading: deque[str] = deque()  # the blobs of those notices
        self._posting = threading.Lock()
        self._sent = 0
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
        for name, work in ("poll", self._poll), ("haul", self._haul), ("download", self._download):
            threading.Thread(target=self._until_lost, args=[work], name=f"pyqs-{name}", daemon=True).start()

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
            for line in self._posts, self._polls, self._hauls, self._downloads:
                line.close()
            self._to_download.put(None)
            self._fail_questions(error)
            self._haul_bell.put(None)
            self._wake_sender()
            if not self._closing:
                self.on_notice(("lost", error), ())

    def _post(self) -> None:
        while not self.error and (self._outgoing or not self._closing):
            if not self._outgoing:
                self._sender_is_awake = False
                if not self._outgoing:
                    self._bell.get()
                continue
            requests, blobs = self._next_batch()
            if self._to_haul or size_of(set(blobs)) > _LIGHT_BYTES:
                requests, blobs = self._set_heavy_aside(requests, blobs)
            self._post_on(self._posts, requests, blobs, {})
            del requests, blobs

    def _set_heavy_aside(self, requests: list[Request], blobs: list[Blob]) -> tuple[list[Request], list[Blob]]:
        """Returns what may leave now. A request that is not a task stays behind all others, such as one it cancels."""
        missing = sorted(freight.offer(self._posts.call, blobs), key=lambda blob: len(blob.view))
        totals = itertools.accumulate(len(blob.view) for blob in missing)
        heavy = {blob.id for blob, total in zip(missing, totals, strict=True) if total > _LIGHT_BYTES}
        now: list[Request] = []
        later: list[Request] = []
        is_hauling = bool(self._to_haul)
        for request in requests:
            number, method, args = request
            if method == "submit":
                if tasks := [task for task in args[0] if heavy.isdisjoint(task[4])]:
                    now.append((number, method, (tasks,)))
                if tasks := [task for task in args[0] if not heavy.isdisjoint(task[4])]:
                    later.append((number, method, (tasks,)))
            elif method != "goodbye" and (is_hauling or later or (heavy and number)):  # a question may have cargo
                later.append(request)
            else:
                now.append(request)
        if later:
            self._to_haul.append((later, blobs))
            self._haul_bell.put(None)
        return now, [blob for blob in blobs if blob.id not in heavy]

    def _haul(self) -> None:
        while True:
            self._haul_bell.get()
            if self.error:
                return
            self._haul_batch(*self._to_haul[0])
            self._to_haul.popleft()

    def _haul_batch(self, requests: list[Request], blobs: list[Blob]) -> None:
        refused = self._hauls.attempt(lambda channel: freight.upload(channel.call, blobs))
        self._post_on(self._hauls, requests, [blob for blob in blobs if blob.id not in refused], refused)

    def _post_on(self, line: Redialler, requests: list[Request], blobs: list[Blob], refused: dict[str, str]) -> None:
        with self._posting:
            line.attempt(partial(self._post_batch, requests, blobs, refused))
            self._sent += len(requests)

    def _post_batch(
        self, requests: list[Request], blobs: list[Blob], refused: dict[str, str], channel: Channel
    ) -> None:
        if refused := refused | freight.upload(channel.call, blobs):
            requests[:] = [self._fail_refused(request, refused) for request in requests]
        channel.call("post", self._name, self._sent, requests)

    def _fail_refused(self, request: Request, refused: dict[str, str]) -> Request:
        """Fail the tasks that need a refused blob, and return the rest. The server itself fails a question."""
        if request[1] != "submit":
            return request
        rest = []
        for task in request[2][0]:
            number, count, _, _, refs, _, note, _ = task
            if failed := freight.failure_of(refs, refused):
                failure = tuple(failed[1]._replace(task=task_label(number, note)))
                self._receive(("outcomes", [(number, 0, count, failed[0], failure)]), ())
            else:
                rest.append(task)
        return (0, "submit", (rest,)) if rest else _NOTHING

    def _poll(self) -> None:
        received = 0
        while True:
            for notice, sizes in self._polls.call("poll", self._name, received, list(self._downloading)):
                if notice[0] == "outcomes" and max(sizes.values(), default=0) > BULKY:
                    self._downloading += sizes
                    self._to_download.put((notice, list(sizes)))
                else:
                    self._receive_with_blobs(self._polls, notice, sizes)
                received += 1

    def _download(self) -> None:
        for notice, refs in iter(self._to_download.get, None):
            self._receive_with_blobs(self._downloads, notice, refs)
            for _ in refs:
                self._downloading.popleft()

    def _receive_with_blobs(self, line: Redialler, notice: Notice, refs: Iterable[str]) -> None:
        self._receive(notice, tuple(filter(None, (freight.download(line.call, ref) for ref in refs))))
