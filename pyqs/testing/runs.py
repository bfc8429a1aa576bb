"""What a test calls. Each call has a server of its own, and leaves no thread, handler or import behind."""

import contextlib
import copy
import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pyqs.definition.loading import Definition, Main, load
from pyqs.definition.runner import Runner
from pyqs.errors import Error, UsageError, kind_of
from pyqs.files.desk import FileDesk
from pyqs.packing import failures, parcel
from pyqs.server.hub import Hub
from pyqs.server.records import Ended
from pyqs.task import Task
from pyqs.testing.counting import Count, count_instead_of_running
from pyqs.testing.node import LocalNode
from pyqs.testing.report import Report
from pyqs.wire.messages import OWNER_SHIFT

StrPath = str | os.PathLike[str]
Source = StrPath | Sequence[StrPath] | Main
"""A definition's file, its files, or its `main(server, args)`."""

T = TypeVar("T")


class RunFailed(Error):
    """`pyqs-server` would have ended with status 1. The message is what it would have said."""


def run_definition(
    definition: Source, args: Sequence[object] = (), *, limit: int | None = None, file_directory: StrPath | None = None
) -> Report:
    """As `pyqs-server FILE --test LIMIT -- ARGS`. Files that tasks send are dropped unless given a directory."""
    ended: list[Ended] = []

    def prepare(runner: Runner) -> Report:
        runner.hub.on_ended.append(ended.extend)
        report = LocalNode(runner, _checked(limit)).report
        runner.closing.callback(_unpack, ended, report)
        return report

    return _run(definition, args, file_directory, prepare)


def count_tasks(definition: Source, args: Sequence[object] = (), *, limit: int | None = None) -> Count:
    """As `pyqs-server FILE --count LIMIT -- ARGS`."""
    return _run(definition, args, None, lambda runner: count_instead_of_running(runner, _checked(limit)))


def run_task(task: Task, *, file_directory: StrPath | None = None) -> Any:
    """One task's result, or its exception, after the pickling of both ways. Its hooks are not called."""
    if not isinstance(task, Task):
        raise UsageError(f"expected a pyqs.Task, not {kind_of(task)}; wrap it in one")
    bare = copy.copy(task)
    bare.hook, bare.on_error = None, lambda server, error: None
    report = run_definition(lambda server, args: server.queue.add(bare), file_directory=file_directory)
    if report.errors:
        raise report.errors[0]
    return report.results[0]


def _run(source: Source, args: Sequence[object], directory: StrPath | None, prepare: Callable[[Runner], T]) -> T:
    if isinstance(args, str):
        raise UsageError(f"args must be a list of words: write args={args.split()!r}")
    with _loaded(source) as definition, _complaints() as complaints:
        parsed = definition.parser().parse_args([str(word) for word in args])
        hub = Hub(None)
        runner = Runner(hub)
        hub.start()
        try:
            runner.server.add_handler = lambda name, function: None  # no gateway brings jobs
            _accept_files(runner, directory)
            findings = prepare(runner)
        except BaseException:
            runner.closing.close()
            hub.close()
            raise
        if runner.run(definition.main, parsed):
            raise RunFailed("\n".join(complaints))
    return findings


def _accept_files(runner: Runner, directory: StrPath | None) -> None:
    hub = runner.hub
    directory = directory or runner.closing.enter_context(tempfile.TemporaryDirectory(prefix="pyqs-files-"))
    desk = FileDesk(hub.loop, hub.methods, hub.welcome, Path(directory))
    hub.on_close.append(desk.close)
    runner.server.file_directory = desk.directory


def _unpack(ended: list[Ended], report: Report) -> None:
    """Copies of their own, since hooks may have changed theirs."""
    for entry, data, _, failure, _ in sorted(ended, key=lambda each: each.entry.id):
        if entry.id >> OWNER_SHIFT:
            continue  # a nested task
        if failure:
            report.errors.append(failures.unpack(data, failure))
            continue
        try:
            report.results.append(parcel.load(data))
        except Exception as problem:
            report.errors.append(failures.unloadable_result(problem))


def _checked(limit: int | None) -> float:
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise UsageError(f"limit must be a number of tasks, at least 1, not {limit!r}")
    return limit or math.inf


@contextlib.contextmanager
def _loaded(source: Source) -> Iterator[Definition]:
    """Afterwards the definition's modules are forgotten, so the next test may bring another `task.py`."""
    if callable(source):
        marked = [value for value in getattr(source, "__globals__", {}).values() if _is_option_parser(value)]
        yield Definition(main=source, add_options=marked[0] if marked and hasattr(source, "__pyqs_main__") else None)
        return
    files = [os.fspath(file) for file in ([source] if isinstance(source, str | os.PathLike) else source)]
    folders = {Path(os.path.abspath(file)).parent for file in files}
    path, modules = list(sys.path), set(sys.modules)
    try:
        yield load(files)
    finally:
        sys.path[:] = path
        new = sys.modules.keys() - modules
        beside = {name for name in new if "." not in name and _folder_of(sys.modules[name]) in folders}
        for name in new:
            if name.partition(".")[0] in beside:
                del sys.modules[name]


def _is_option_parser(value: object) -> bool:
    return type(value) is type(load) and "__pyqs_options__" in vars(value)


def _folder_of(module: object) -> Path | None:
    """Where a top-level module or package was found."""
    place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    return Path(place).parent if place else None


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    log, collector = logging.getLogger("pyqs"), _Collector()
    log.addHandler(collector)
    try:
        yield collector.messages
    finally:
        log.removeHandler(collector)
