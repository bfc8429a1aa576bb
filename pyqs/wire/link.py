"""A peer's side of a session, and the same for a peer that lives in the server's own process."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from pyqs import errors
from pyqs.wire.blobs import NO_CARGO, Blob, Cargo
from pyqs.wire.endpoint import Methods
from pyqs.wire.loop import Loop
from pyqs.wire.session import Notice, Request, Session

_MERGED = -1  # in place of a question's number, for an item of `add`
_ITEMS_PER_BATCH = 4096
_ITEMS_PER_BREATH = 384


class Link:
    """Any thread may use it. `on_notice(notice, blobs)` is called on the link's own thread and must be quick.

    When the session is over for any reason but `close`, the last notice is `("lost", error)`.
    """

    on_notice: Callable[[Notice, tuple[Blob, ...]], object]

    def __init__(self) -> None:
        self.on_notice = lambda notice, blobs: None
        self.routes: dict[str, Callable[[Notice, tuple[Blob, ...]], object]] = {}  # for notices of these names
        self._outgoing: deque[tuple[int, str, Any, Cargo]] = deque()
        self._sender_is_awake = False
        self._numbers = itertools.count(1)
        self._questions: dict[int, Future[tuple[Any, tuple[Blob, ...]]]] = {}
        self.error: errors.Error | None = None

    def tell(self, method: str, *args: Any, cargo: Cargo = NO_CARGO) -> None:
        self._send((0, method, args, cargo))

    def add(self, method: str, item: Any, cargo: Cargo = NO_CARGO) -> None:
        """Like `tell(method, [item])`, but items that wait together leave in one list."""
        self._outgoing.append((_MERGED, method, item, cargo))
        if not self._sender_is_awake:
            self._rouse()
        elif not len(self._outgoing) % _ITEMS_PER_BREATH:
            time.sleep(0)  # or the sender waits 5 ms for the GIL after each of its system calls, and tasks pile up

    def ask(self, method: str, *args: Any, cargo: Cargo = NO_CARGO) -> Any:
        return self.question(method, *args, cargo=cargo).result()[0]

    def question(self, method: str, *args: Any, cargo: Cargo = NO_CARGO) -> Future[tuple[Any, tuple[Blob, ...]]]:
        """The future answer, with the blobs that it refers to."""
        number = next(self._numbers)
        answer = self._questions[number] = Future()
        self._send((number, method, args, cargo))
        if self.error:
            self._fail_questions(self.error)
        return answer

    def catch_up(self) -> None:
        """Wait until the server has acted on all that was sent, and its notices so far have been received."""
        self.ask("ping")

    def close(self) -> None:
        raise NotImplementedError

    def _wake_sender(self) -> None:
        raise NotImplementedError

    def _send(self, message: tuple[int, str, Any, Cargo]) -> None:
        self._outgoing.append(message)
        if not self._sender_is_awake:
            self._rouse()

    def _rouse(self) -> None:
        try:
            self._sender_is_awake = True
            self._wake_sender()
        except KeyboardInterrupt:  # a notebook carries on after one, and must not find the sender asleep
            self._wake_sender()
            raise

    def _next_batch(self) -> tuple[list[Request], list[Blob]]:
        self._sender_is_awake = False
        requests: list[Request] = []
        blobs: list[Blob] = []
        items: list[Any] = []
        merging, last_cargo = None, NO_CARGO
        for _ in range(min(len(self._outgoing), _ITEMS_PER_BATCH)):
            number, method, payload, cargo = self._outgoing.popleft()
            if cargo is not last_cargo:
                blobs += cargo.blobs
                last_cargo = cargo
            if number != _MERGED:
                merging = None
                requests.append((number, method, payload))
            elif method is merging:
                items.append(payload)
            else:
                merging, items = method, [payload]
                requests.append((0, method, (items,)))
        return requests, blobs

    def _receive(self, notice: Notice, blobs: tuple[Blob, ...]) -> None:
        if notice[0] != "answer":
            self.routes.get(notice[0], self.on_notice)(notice, blobs)
        elif answer := self._questions.pop(notice[1], None):
            if notice[3]:
                answer.set_exception(errors.rebuild(*notice[3]))
            else:
                answer.set_result((notice[2], blobs))

    def _fail_questions(self, error: errors.Error) -> None:
        self.error = error
        for answer in list(self._questions.values()):
            with contextlib.suppress(InvalidStateError):
                answer.set_exception(error)


class LocalLink(Link):
    """Nothing is serialised: requests are handed to the server's loop, and notices come straight back."""

    def __init__(self, loop: Loop, methods: Methods) -> None:
        super().__init__()
        self._loop = loop
        self.session = _LocalSession(methods, self._receive)
        self.session.on_end.append(self._ended)

    def close(self) -> None:
        self.tell("goodbye", "left")

    def _wake_sender(self) -> None:
        self._loop.post(self._deliver)

    def _deliver(self) -> None:
        requests, _alive = self._next_batch()
        self.session.handle(requests)
        if self._outgoing:
            self._wake_sender()

    def _ended(self, reason: str) -> None:
        error = errors.ClusterBroken("the server has been shut down")
        self._fail_questions(error)
        if reason != "left":
            self.on_notice(("lost", error), ())


class _LocalSession(Session):
    def __init__(self, methods: Methods, receive: Callable[[Notice, tuple[Blob, ...]], None]) -> None:
        super().__init__(methods)
        self._receive = receive

    def send(self, *notice: Any, cargo: Iterable[Blob] = ()) -> None:
        if self.is_open:
            self._receive(notice, tuple(cargo))
