"""How many tasks a worker asks for, judged from those that it has just run."""

import math
import time

BATCH_SECONDS = 0.015
_SLOW_LINK = 0.002
_GROWTH = 8
_MOST = 200_000


class Appetite:
    def __init__(self) -> None:
        self._per_task = math.inf
        self._round_trip = 0.0
        self._limit = 1
        self._clock: tuple[float, float | None] = 0.0, None  # seconds of work before, and since when it works now
        self._measured = 0.0

    def start_work(self) -> None:
        self._clock = self._worked(), time.monotonic()

    def stop_work(self) -> None:
        """A wait for tasks must not pass for their length, or a hungry worker would ask for ever fewer."""
        self._clock = self._worked(), None

    @property
    def is_working(self) -> bool:
        return self._clock[1] is not None

    def ran(self, count: int) -> None:
        """This many tasks have ended since the last call."""
        seconds = self._worked() - self._measured
        if count:
            self._measured += seconds
            self._per_task = max(seconds / count, 1e-8)
            self._limit = min(max(self._limit, _GROWTH * count), _MOST)
        else:
            self._per_task = max(self._per_task, seconds)

    def waited(self, round_trip: float) -> None:
        """One delay says little of a link, so the estimate rises slowly and falls at once."""
        self._round_trip = min(round_trip, 2 * self._round_trip + _SLOW_LINK)

    @property
    def link_is_slow(self) -> bool:
        return self._round_trip > _SLOW_LINK

    def when_idle(self) -> int:
        horizon = BATCH_SECONDS + 2 * self._round_trip * self.link_is_slow
        return max(1, min(self._limit, int(horizon / self._per_task)))

    def when_busy(self, unstarted: int) -> int:
        """On a slow link a worker asks ahead, unless its tasks are so long that the wait hardly counts."""
        if not self.link_is_slow or self._per_task > 20 * self._round_trip:
            return 0
        return max(0, self.when_idle() - unstarted)

    def seconds_to_start(self, unstarted: int) -> float:
        """After this long, tasks that are still in hand are behind a slow one and had better go elsewhere."""
        return BATCH_SECONDS + 2 * unstarted * min(self._per_task, BATCH_SECONDS + 20 * self._round_trip)

    def _worked(self) -> float:
        before, since = self._clock
        return before if since is None else before + time.monotonic() - since
