"""Tasks with futures among their arguments. They wait here, in no queue and no slot, for those results."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pyqs.packing import calls
from pyqs.wire.blobs import Cargo
from pyqs.wire.messages import Submission

if TYPE_CHECKING:
    from pyqs.client.client import Client


@dataclass
class _Held:
    submission: Submission
    cargo: Cargo
    inputs: Sequence[Future[Any]]
    missing: int


class Dependencies:
    def __init__(self, client: "Client") -> None:
        self._client = client
        self._held: dict[int, _Held] = {}
        self._lock = threading.Lock()

    def hold(self, submission: Submission, cargo: Cargo, inputs: Sequence[Future[Any]]) -> None:
        number = submission[0]
        self._held[number] = _Held(submission, cargo, inputs, len(inputs))
        on_done = partial(self._input_done, number)
        for future in inputs:
            Future.add_done_callback(future, on_done)  # not `TaskFuture`'s, which takes this for a wait

    def drop(self, number: int) -> bool:
        """Cancel a task if it is still waiting here."""
        with self._lock:
            held = self._held.pop(number, None)
        if held:
            self._client.post("failed", number, CancelledError(), True)
        return held is not None

    def _input_done(self, number: int, future: Future[Any]) -> None:
        error = CancelledError() if future.cancelled() else future.exception()
        with self._lock:
            if not (held := self._held.get(number)):
                return
            held.missing -= 1
            if held.missing and error is None:
                return
            del self._held[number]
        if error is None:
            try:
                self._send(held)
                return
            except Exception as unpicklable:
                error = unpicklable
        # Through the delivery thread, so that a long chain fails link by link and not by recursion.
        self._client.post("failed", number, error, future.cancelled())

    def _send(self, held: _Held) -> None:
        client = self._client
        number, count, offset, call, refs, terms, note, key = held.submission
        values = [Future.result(future) for future in held.inputs]
        data, cargo, _ = client.packer.pack_call(calls.with_inputs, (call, refs[0], values), None)
        if key and client.make_key:
            key = client.make_key(calls.with_inputs, (key, values), None, cargo.refs[0])
        cargo = Cargo.of([*cargo.blobs, *held.cargo.blobs])
        client.link.add("submit", (number, count, offset, data, cargo.refs, terms, note, key), cargo)
