"""What a run asks of its server, which is in another process."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

from pyqs.client.progress import Reading
from pyqs.errors import Error
from pyqs.monitor.display import Display
from pyqs.wire.address import Address

_ANSWER_SECONDS = 5
_LOOK_SECONDS = 2


class Watcher:
    """Any thread may use it. Pyro5 is imported with the first question, which a short run never asks."""

    def __init__(self, address: Address, key: str | None) -> None:
        self._address, self._key = address, key
        self.server_has_ended = False
        self.has_work = True

    def node_died(self, node_id: str) -> None:
        self._ask("node_died", node_id)

    def keep_has_work_fresh(self) -> None:
        """Launchers look at it while they carry their nodes' traffic, and cannot wait for an answer."""

        def keep_asking() -> None:
            while not self.server_has_ended:
                time.sleep(_LOOK_SECONDS)
                if status := self._ask("status"):
                    self.has_work = _has_work(status)

        threading.Thread(target=keep_asking, daemon=True).start()

    def has_nodes(self) -> bool:
        status = self._ask("status")
        return status is not None and bool(status["nodes"])

    def wait_until_stranded(self, *, serving: bool) -> bool:
        """True once the server needs nodes and has none; False if it ends instead."""
        while not self.server_has_ended:
            time.sleep(_LOOK_SECONDS)
            status = self._ask("status")
            if status and status["ending"]:  # it has sent its nodes away, and may take long over its last hooks
                break
            if status and not status["nodes"] and (serving or _has_work(status)):
                return True
        return False

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        channel = functools.cache(self._dial)
        with Display() as display:
            display.watch(lambda: channel().call("status"))
            try:
                yield
            finally:
                display.close(_TimeAlone())

    def _ask(self, method: str, *args: object) -> Any:
        """None if the server does not answer."""
        if not self.server_has_ended:
            with contextlib.suppress(Error), self._dial() as channel:
                return channel.call(method, *args)
        return None

    def _dial(self) -> Any:
        from pyqs.wire.channel import Channel

        return Channel(self._address, self._key, _ANSWER_SECONDS)


class _TimeAlone(Reading):
    """A server that has ended cannot give its last counts, and earlier ones would pass for them."""

    def describe(self, took: float | None = None) -> str:
        from tqdm import tqdm

        return f"ended after {tqdm.format_interval(took or 0)}"


def _has_work(status: dict[str, Any]) -> bool:
    return bool(status["tasks"]["waiting"] or status["tasks"]["running"] or status["more_to_come"])
