"""Telling owners why their tasks cannot run."""

from collections.abc import Callable

from pyqs.server.dispatcher import Dispatcher
from pyqs.server.records import Needs, Owner
from pyqs.wire.loop import Loop

_PERIOD = 1.0


class Patrol:
    """It walks the lanes for as long as there are any, and clears away the empty ones."""

    def __init__(self, loop: Loop, dispatcher: Dispatcher, warn: Callable[[str, Owner], object]) -> None:
        self._loop, self._dispatcher, self._warn = loop, dispatcher, warn
        self.is_due = False
        self._obstacles: dict[Needs, tuple[str, bool]] = {}  # of the last round, each with whether it has been told

    def schedule(self) -> None:
        self.is_due = True
        self._loop.call_later(_PERIOD, self._walk)

    def _walk(self) -> None:
        """An obstacle is told once, when it has held for two rounds: nodes may just be starting."""
        self.is_due = False
        dispatcher, earlier = self._dispatcher, self._obstacles
        dispatcher.ledger.drop_empty_lanes()
        self._obstacles = {}
        for needs, lane in dispatcher.ledger.lanes.items():
            if lane.ready and not dispatcher.on_hold and (obstacle := dispatcher.scheduler.obstacle(needs)):
                before, told = earlier.get(needs, ("", False))
                self._obstacles[needs] = obstacle, obstacle == before
                if obstacle == before and not told:
                    count = sum(entry.count for entry in lane.ready.values())
                    waiting = "1 task is" if count == 1 else f"{count:,} tasks are"
                    self._warn(f"{waiting} waiting: {obstacle}", needs.owner)
