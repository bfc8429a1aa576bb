"""status, history and jobs"""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from pyqs.cli.common import log
from pyqs.cli.manage.finding import URI_HELP, AddCommand, add_key, connect, means_a_server, split_uri
from pyqs.errors import UsageError
from pyqs.monitor import text

_MOST_JOBS = 100_000
_ROWS_PER_CALL = 2000


def add_commands(add: AddCommand) -> None:
    status = add("status", _status, "show nodes, running tasks, queues and failures")
    status.add_argument("uri", nargs="?", metavar="URI", help=URI_HELP)

    history = add("history", _history, "show the life of each task that has ended")
    history.add_argument(
        "source",
        nargs="?",
        metavar="URI_OR_JOURNAL",
        help="a server, a journal or its folder (your running server, or else your latest journal)",
    )
    history.add_argument("--failed", action="store_true", help="only the failures")
    history.add_argument("--task", type=int, metavar="ID", help="only this task")

    jobs = add("jobs", _jobs, "list the running, failed and waiting jobs of one queue")
    jobs.usage = "%(prog)s [URI] [QUEUE] [options]"
    jobs.add_argument("words", nargs="*", metavar="QUEUE", help="a queue, as status names it (tasks)")
    jobs.add_argument("--limit", type=int, default=100, metavar="N", help="list at most N (100)")

    for parser in status, history, jobs:
        parser.add_argument("--json", action="store_true", help="print JSON")
        add_key(parser)


def _status(options: argparse.Namespace) -> None:
    with connect(options.uri, options.key) as channel:
        snapshot = channel.call("status")
    _print([json.dumps(snapshot, indent=2)] if options.json else text.status(snapshot))


def _jobs(options: argparse.Namespace) -> None:
    uri, queues = split_uri(options.words)
    if len(queues) > 1:
        raise UsageError(f"jobs lists one queue, not {len(queues)}")
    if not 1 <= options.limit <= _MOST_JOBS:
        raise UsageError(f"--limit must be from 1 to {_MOST_JOBS}, not {options.limit}")
    with connect(uri, options.key) as channel:
        jobs = channel.call("list_jobs", queues[0] if queues else "tasks", options.limit + 1)
    _print((_json_array if options.json else text.jobs)(jobs[: options.limit]))
    if len(jobs) > options.limit:
        log.warning("there are more than these %d; see --limit", options.limit)


def _history(options: argparse.Namespace) -> None:
    rows = _rows(options.source, options.key)
    if options.failed:
        rows = (row for row in rows if row["state"] == "failed")
    if options.task is not None:
        rows = (row for row in rows if 0 <= options.task - row["id"] < row.get("count", 1))
    first = next(rows, None)  # a source that cannot be read raises here, before anything is printed
    if first:
        rows = itertools.chain([first], rows)
    elif not options.json:
        outcome = "failed" if options.failed else "ended"
        if options.task is not None:
            raise UsageError(
                f"no task {options.task} is known to have {outcome}; `pyqs-manage jobs` lists the unfinished"
            )
        print(f"No task has {outcome}.")
        return
    _print(_json_array(rows) if options.json else text.history(rows, lives=not options.failed))


def _rows(source: str | None, key: str | None) -> Iterator[dict[str, Any]]:
    from pyqs.journal.reading import find_journal, history

    if means_a_server(source):
        return _rows_of_server(source, key)
    path = find_journal(source)
    if str(path) != source:
        log.warning("from the journal %s", path)
    return history(path)


def _rows_of_server(uri: str | None, key: str | None) -> Iterator[dict[str, Any]]:
    with connect(uri, key) as channel:
        after = 0
        while after is not None:
            rows, after = channel.call("history", after, _ROWS_PER_CALL)
            if after is None:
                log.warning("this server keeps no journal, so it remembers only its latest tasks")
            yield from rows
            if len(rows) < _ROWS_PER_CALL:  # a busy server would otherwise never run out of new rows
                return


def _json_array(items: Iterable[Any]) -> Iterator[str]:
    """One item to a line, so that a long history is never in memory."""
    yield "["
    held = None
    for item in items:
        if held:
            yield held + ","
        held = json.dumps(item)
    yield f"{held}\n]" if held else "]"


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
