"""Counting a definition's tasks without running any."""

import logging
import time
from dataclasses import dataclass, field

from pyqs.definition.loading import run_users_code
from pyqs.definition.queue import Generator
from pyqs.definition.runner import Runner
from pyqs.errors import UsageError, kind_of
from pyqs.task import WAIT, NamedTask, Task

log = logging.getLogger("pyqs")

_MOST_WAITS_IN_A_ROW = 1000
_NEWS_SECONDS = 5.0


@dataclass
class Yield:
    """What one generator gave."""

    name: str
    tasks: int = 0
    waits: int = 0
    is_exhausted: bool = False


@dataclass
class Count:
    queued: int = 0  # with `queue.add`
    generators: list[Yield] = field(default_factory=list)

    @property
    def tasks(self) -> int:
        return self.queued + sum(generator.tasks for generator in self.generators)

    @property
    def is_complete(self) -> bool:
        return all(generator.is_exhausted for generator in self.generators)

    def __str__(self) -> str:
        lines = [f"{self.queued:>11,} queued by the definition"] if self.queued else []
        for each in self.generators:
            waits = f", with {each.waits:,} WAIT" if each.waits else ""
            lines.append(f"{each.tasks:>11,} from {each.name}{waits}{'' if each.is_exhausted else ' (not to its end)'}")
        return "\n".join([*lines, f"{self.tasks:>11,} in all{'' if self.is_complete else ', at least'}"])


def count_instead_of_running(runner: Runner, limit: float) -> Count:
    """The count fills up once the definition's `main` has returned, and then the run ends."""
    count, queue = Count(), runner.server.queue

    def drain_all() -> None:
        count.queued = queue.added
        for generator in queue.generators:  # which may add more of them
            run_users_code("a task generator failed", _drain, generator, count, limit)
            count.queued = queue.added
        runner.server.exit()

    queue.send_named = lambda number, task: None
    runner.on_started.append(drain_all)
    return count


def _drain(generator: Generator, count: Count, limit: float) -> None:
    room = limit - count.tasks
    seen = Yield(getattr(generator.tasks, "__name__", f"a {type(generator.tasks).__name__}"))
    count.generators.append(seen)
    waits_in_a_row, news_at = 0, time.monotonic() + _NEWS_SECONDS
    for task in generator.tasks:
        if task is WAIT:
            seen.waits += 1
            waits_in_a_row += 1
            if waits_in_a_row >= _MOST_WAITS_IN_A_ROW:
                log.warning("%s waits for results, and a count has none; use --test", seen.name)
                return
            continue
        if not isinstance(task, Task | NamedTask):
            raise UsageError(f"{seen.name} yielded {kind_of(task)}, not a pyqs.Task; wrap it in one")
        if seen.tasks >= room:
            return
        seen.tasks += 1
        waits_in_a_row = 0
        if time.monotonic() > news_at:
            news_at = time.monotonic() + _NEWS_SECONDS
            log.warning("%s tasks so far; Ctrl-C ends the count", f"{count.tasks:,}")
    seen.is_exhausted = True
