"""The journal of the definition's tasks."""

import argparse
from functools import partial
from pathlib import Path

from pyqs.definition.runner import Runner
from pyqs.errors import UsageError
from pyqs.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the journal").add_argument
    add("--resume", action="store_true", help="take finished tasks from the journal of the latest run")
    add("--force", action="store_true", help="resume although the code or the directory has changed")
    add("--journal", metavar="DIR", help="keep the journal here (the user's state directory)")
    add("--no-journal", action="store_true", help="keep none")
    add("--fsync", type=float, metavar="MS", help="sync to disk every MS milliseconds; 0: before each acknowledgement")


def attach(runner: Runner, options: argparse.Namespace) -> None:
    files = options.definition.files
    if options.resume and options.no_journal:
        raise UsageError("--resume needs the journal; leave out --no-journal")
    if options.fsync is not None and not options.fsync >= 0:
        raise UsageError(f"--fsync takes 0 or more milliseconds, not {options.fsync:g}")
    if options.no_journal or not files or getattr(options, "test", None) is not None:
        return

    from pyqs.journal.keys import KeyMaker
    from pyqs.journal.shelf import Shelf, refusal, remove
    from pyqs.packing.user_code import user_code
    from pyqs.server.journal_desk import SYNC_SECONDS, JournalDesk

    hub = runner.hub
    shelf = Shelf(options.journal, files, options.definition_arguments)
    journal = shelf.resume(options.force) if options.resume else shelf.start_afresh()
    journal.note_code({file: Path(file).read_bytes() for file in files} | user_code.files())
    sync_seconds = SYNC_SECONDS if options.fsync is None else options.fsync / 1000
    desk = hub.loop.call(JournalDesk, hub, journal, runner.stop, sync_seconds)
    keys = KeyMaker(with_code=False)  # changed code is refused above, or the user has said that it does not matter
    keys_in_main = KeyMaker(with_code=False)  # only for the initialization tasks that `main` sets

    def make_key(task: Task, context: str) -> bytes | None:
        if task.key is not None:
            return keys.of_name(task.key)
        return keys.of_call(task.function, task.args, task.kwargs, context)

    def begin() -> None:
        """`main` may set initialization tasks after it has added others, so these cannot be part of their keys."""
        initialization = keys_in_main.initialization.hex()
        if hub.loop.call(journal.fact, "initialization") not in (None, initialization) and not options.force:
            raise refusal("the initialization tasks or their arguments have changed")
        hub.loop.call(journal.set_fact, "initialization", initialization)
        hub.loop.call(journal.set_fact, "finished", None)
        runner.server.on_initialization_task = partial(add_initialization, keys)

    def add_initialization(maker: KeyMaker, task: Task, context: str) -> None:
        maker.add_initialization(task.function, task.args, task.kwargs, context)

    def close() -> None:
        finished = runner.finished and not desk.is_broken
        is_of_no_use = not (finished or desk.is_broken) and journal.is_empty()
        if finished:
            journal.set_fact("finished", "yes")
        desk.close()
        if finished:
            shelf.keep_only(journal.path)
        elif is_of_no_use:  # it would hide an earlier one from `--resume`
            remove(journal.path)

    runner.server.queue.make_key = make_key
    runner.server.on_initialization_task = partial(add_initialization, keys_in_main)
    runner.on_started.append(begin)
    hub.on_close.append(close)
