"""Acting on whole queues a slice at a time, so that a million jobs do not hold up the server's loop."""

import logging
from collections import deque
from collections.abc import Callable, Generator

from pyqs.errors import Error
from pyqs.server.keeper import Action, QueueKeeper
from pyqs.wire.endpoint import Call
from pyqs.wire.loop import Loop

log = logging.getLogger("pyqs")

_JOBS_PER_TURN = 2000


class Steering:
    """Commands run one after another, so none sees a queue that another is half way through."""

    def __init__(self, loop: Loop, find: Callable[[str | None], dict[str, QueueKeeper]]) -> None:
        self._loop, self._find = loop, find
        self._commands: deque[tuple[Call, Generator[None, None, dict[str, int]]]] = deque()

    def order(self, call: Call, action: Action, queue: str | None) -> None:
        """Answers `call` in the turn of the last slice, since that may end the run."""
        self._commands.append((call, self._steps(action, queue)))
        if len(self._commands) == 1:
            self._step()

    def _step(self) -> None:
        call, steps = self._commands[0]
        try:
            next(steps)
        except Exception as end:
            self._commands.popleft()
            _answer(call, end)
        if self._commands:
            self._loop.post(self._step)

    def _steps(self, action: Action, queue: str | None) -> Generator[None, None, dict[str, int]]:
        touched = {}
        for name, keeper in self._find(queue).items():
            if action in ("pause", "resume"):
                touched[name] = keeper.control(action, name, None)
            else:
                touched[name] = yield from _in_slices(keeper, action, name)
        return touched


def _in_slices(keeper: QueueKeeper, action: Action, queue: str) -> Generator[None, None, int]:
    jobs = deque(keeper.candidates(action, queue))
    # Workers must not start the jobs that are yet to be removed.
    holds = action != "retry" and len(jobs) > _JOBS_PER_TURN and not _is_paused(keeper, queue)
    if holds:
        keeper.control("pause", queue, None)
    touched = 0
    while True:
        touched += keeper.apply(action, [jobs.popleft() for _ in range(min(len(jobs), _JOBS_PER_TURN))])
        if not jobs:
            break
        yield
    if holds:
        keeper.control("resume", queue, None)
    return touched


def _is_paused(keeper: QueueKeeper, queue: str) -> bool:
    return any(each["paused"] for each in keeper.describe_queues() if each["name"] == queue)


def _answer(call: Call, end: Exception) -> None:
    if isinstance(end, StopIteration):
        call.reply(end.value)
    elif isinstance(end, Error):
        call.fail(end)
    else:
        log.error("internal error; please report it", exc_info=end)
        call.fail(Error(f"the server failed: {end!r}"))
