"""The `server` that definitions and hooks are given."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pyqs.definition.events import EventHooks
from pyqs.definition.queue import Queue
from pyqs.errors import UsageError, kind_of
from pyqs.packing.packer import Packer
from pyqs.task import DEFAULT_TERMS, Task
from pyqs.wire.link import Link

if TYPE_CHECKING:
    from pyqs.client.tuples import TupleSpace

Handler = Callable[[bytes], bytes]


class Server:
    def __init__(self, link: Link, uri: str) -> None:
        self._link, self._packer = link, Packer()
        self.uri = uri
        self.queue = Queue(link, self._packer)
        self.file_directory: Path | None = None
        self.hooks = EventHooks()
        self.is_exiting = False
        self.add_handler: Callable[[str, Handler], object] | None = None  # set by the gateways
        self.on_initialization_task: Callable[[Task, str], object] | None = None  # set by the journal

    def add_task_generator(self, tasks: Iterable[object]) -> None:
        """Draw tasks as nodes need them. `yield pyqs.WAIT` pauses until all that it yielded are done."""
        self.queue.add_generator(tasks)

    def add_hook(
        self, event: str, function: Callable[..., object], name: str | None = None, repeat: int | None = None
    ) -> str:
        """Returns the hook's name. With `repeat`, it is removed after that many calls."""
        return self.hooks.add(event, function, name, repeat)

    def delete_hook(self, event: str, name: str | None = None) -> None:
        """Remove one hook, or all of that event."""
        self.hooks.delete(event, name)

    def set_initialization_task(self, *tasks: Task) -> None:
        """Run these once in every worker process, before its first task."""
        self._add_chores("initialize", tasks)

    def set_finalization_task(self, *tasks: Task) -> None:
        """Run these once in every worker process, after its last task."""
        self._add_chores("finalize", tasks)

    def handle(self, name: str, function: Handler) -> None:
        """Run the jobs of a beanstalk tube or a Gearman function on the nodes."""
        if not self.add_handler:
            raise UsageError("server.handle needs a gateway; start the server with --beanstalk or --gearman")
        self.add_handler(name, function)

    def exit(self) -> None:
        """End the run once the current hook returns. No further task is handed out, and no hook runs."""
        self.is_exiting = True
        self._link.tell("hold")

    @cached_property
    def space(self) -> "TupleSpace":
        from pyqs.client.tuples import TupleSpace

        return TupleSpace(self._link, self._packer)

    def _add_chores(self, kind: str, tasks: tuple[Task, ...]) -> None:
        for task in tasks:
            if not isinstance(task, Task):
                raise UsageError(f"expected a pyqs.Task, not {kind_of(task)}; wrap it in one")
            if task.hook or task.on_error or task.terms != DEFAULT_TERMS:
                raise UsageError(
                    "an initialization or finalization task runs once in every worker, "
                    "and takes no option but args, kwargs and note"
                )
            data, cargo, _ = self._packer.pack_call(task.function, task.args, task.kwargs)
            self._link.tell("add_chores", kind, [(data, cargo.refs)], cargo=cargo)
            if kind == "initialize" and self.on_initialization_task:
                self.on_initialization_task(task, cargo.refs[0])
