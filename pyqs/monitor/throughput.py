"""How fast tasks end: just now, and over the whole run, in bounded memory and with no timer."""

from collections import deque
from dataclasses import dataclass
from typing import Any

_RATE_SECONDS = 10
_MARKS_KEPT = 1000
_MOST_STEPS = 240


@dataclass(slots=True)
class _Mark:
    """The tasks that ended within one second or so."""

    since: float  # when the work that they stand for began
    first: float
    last: float
    count: int


class Throughput:
    def __init__(self, now: float) -> None:
        self._origin = now
        self._marks: deque[_Mark] = deque(maxlen=_MARKS_KEPT)
        self._step = 1  # seconds; it doubles as the run grows
        self._done: list[int] = []
        self._failed: list[int] = []

    def add(self, done: int, failed: int, begun: float, now: float) -> None:
        marks = self._marks
        if not marks or now - marks[-1].first >= 1:
            marks.append(_Mark(max(begun, marks[-1].last) if marks else begun, now, now, 0))
        marks[-1].last = now
        marks[-1].count += done + failed
        self._reach(now)
        self._done[-1] += done
        self._failed[-1] += failed

    def rate(self, now: float, enough: int) -> float:
        """Tasks a second over the last ten seconds, or over as long as it took for `enough` of them to end."""
        count, since = 0, now
        for mark in reversed(self._marks):
            if count >= enough and now - mark.last > _RATE_SECONDS:
                break
            count, since = count + mark.count, mark.since
        return count / (now - since) if now > since else 0.0

    def series(self, now: float) -> dict[str, Any]:
        """How many tasks ended in each `step` seconds since the start. The last step is not over yet."""
        self._reach(now)
        return {"step": self._step, "done": self._done[:], "failed": self._failed[:]}

    def _reach(self, now: float) -> None:
        while (steps := int((now - self._origin) / self._step) + 1) > _MOST_STEPS:
            self._step *= 2
            for counts in self._done, self._failed:
                counts[:] = [sum(counts[at : at + 2]) for at in range(0, len(counts), 2)]
        if missing := steps - len(self._done):
            self._done += [0] * missing
            self._failed += [0] * missing
