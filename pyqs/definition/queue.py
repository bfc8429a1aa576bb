"""`server.queue`: the definition's tasks, from `add` until their hooks have run."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyqs.errors import UsageError, kind_of
from pyqs.packing.packer import Packer
from pyqs.task import WAIT, Hook, NamedTask, Task
from pyqs.wire.link import Link
from pyqs.wire.messages import SINGLE

_SPARE = 30  # tasks drawn beyond what the workers ask for
_MOST_STUCK = 200_000  # tasks that wait for a node that fits them
_MOST_UNHOOKED = 1000  # tasks that have left the queue, and whose hooks have not run
_DRAW_SECONDS = 0.02

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any] | None]


@dataclass(eq=False)
class Generator:
    tasks: Iterator[Any]
    unfinished: int = 0
    is_waiting: bool = False


class FollowUp(NamedTuple):
    """What is to happen when a task has ended. Consecutive tasks usually share one."""

    hook: Hook | None = None
    on_error: Hook | None = None
    generator: Generator | None = None


class Demand(NamedTuple):
    """The server's latest word on our tasks."""

    seen: int = 0  # the number of the latest that it has
    waiting: int = 0
    appetite: int = 0  # how many the workers ask for at a time, together
    has_idle_cpus: bool = False


class Queue:
    def __init__(self, link: Link, packer: Packer) -> None:
        self._link, self._packer = link, packer
        self.follow_ups: dict[int, FollowUp] = {}
        self.generators: list[Generator] = []
        self.demand = Demand()
        self.added = 0
        self.make_key: Callable[[Task, str], bytes | None] | None = None
        self.wrap: Callable[[Call], Call] | None = None  # lets a profile run put itself around every call
        self.send_named: Callable[[int, NamedTask], object] | None = None
        self._submitted = 0
        self._last = FollowUp()

    def add(self, task: Task | NamedTask) -> int:
        """Queue a task, as it is now, and return its number."""
        return self._add(task, None)

    def __len__(self) -> int:
        """How many tasks are waiting or running, or have ended and await their hook."""
        return len(self.follow_ups)

    def __bool__(self) -> bool:
        return True

    @property
    def none_waits(self) -> bool:
        return not self.follow_ups or (self.demand.seen == self._submitted and not self.demand.waiting)

    def add_generator(self, tasks: Iterable[Any]) -> None:
        if not isinstance(tasks, Iterable):
            hint = "; call it, as in add_task_generator(tasks())" if callable(tasks) else ""
            raise UsageError(f"a task generator must be iterable, and {kind_of(tasks)} is not{hint}")
        self.generators.append(Generator(iter(tasks)))

    def draw(self) -> bool:
        """Draw what the nodes will soon need, from the first generator that is not waiting.

        Returns True if there may be more to draw at once.
        """
        generator = next((each for each in self.generators if not (each.is_waiting and each.unfinished)), None)
        if not generator or (room := self._room()) < 1:
            return False
        generator.is_waiting = False
        deadline = time.monotonic() + _DRAW_SECONDS  # a slow generator must let hooks have their turn
        for task in generator.tasks:
            if task is WAIT:
                generator.is_waiting = True
                return True
            self._add(task, generator)
            room -= 1
            if not room or time.monotonic() > deadline:
                return True
        self.generators.remove(generator)
        return True

    def _room(self) -> int:
        demand = self.demand
        unseen = self._submitted - demand.seen
        ahead = 2 * demand.appetite + _SPARE
        if len(self.follow_ups) - demand.waiting - unseen > max(_MOST_UNHOOKED, 2 * ahead):
            return 0  # the hooks are behind
        # If cpus idle while tasks wait, those wait for something else, and must not hold back the rest.
        stuck = demand.has_idle_cpus and demand.waiting < _MOST_STUCK
        return ahead - unseen - (0 if stuck else demand.waiting)

    def _add(self, task: Task | NamedTask, generator: Generator | None) -> int:
        number = self.added + 1
        if isinstance(task, Task):
            function, args, kwargs = task.function, task.args, task.kwargs
            if self.wrap:
                function, args, kwargs = self.wrap((function, args, kwargs))
            data, cargo, futures = self._packer.pack_call(function, args, kwargs)
            if futures:
                raise UsageError("a Task cannot wait for a future; add it from the hook of the task that it needs")
            key = self.make_key(task, cargo.refs[0]) if self.make_key else None
            self._link.add("submit", (number, 1, SINGLE, data, cargo.refs, task.terms, task.note, key), cargo)
            self._submitted = number
        elif not isinstance(task, NamedTask):
            raise UsageError(f"only a pyqs.Task can be queued, not {kind_of(task)}; wrap it in one")
        elif self.send_named:
            self.send_named(number, task)
        else:
            raise UsageError("a NamedTask needs Gearman workers; start the server with --gearman PORT")
        last = self._last
        if task.hook is not last.hook or task.on_error is not last.on_error or generator is not last.generator:
            last = self._last = FollowUp(task.hook, task.on_error, generator)
        self.follow_ups[number] = last
        self.added = number
        if generator:
            generator.unfinished += 1
        return number
