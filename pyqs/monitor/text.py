"""Snapshots and histories as text for a terminal. Notes and errors are users' text, and must not steer it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pyqs.client.progress import counted, describe_rate
from pyqs.monitor.failures import FailureGroups
from pyqs.monitor.registry import Record
from pyqs.wire.messages import Failure

_LONGEST_CELL = 100
_TRACEBACKS_IN_STATUS = 5


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A head that starts with > is that of a column of numbers."""
    lines = [[head.lstrip(">") for head in heads], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{'>' if head.startswith('>') else '<'}{width}" for head, width in zip(heads, widths, strict=True)]
    return ("  ".join(map(format, line, forms)).rstrip() for line in lines)


def status(snapshot: dict[str, Any]) -> Iterator[str]:
    tasks, nodes = snapshot["tasks"], snapshot["nodes"]
    yield f"{printable(snapshot['uri'])}, up for {duration(snapshot['uptime'])}"
    if snapshot["dashboard"]:
        yield f"Dashboard: {snapshot['dashboard']}"
    parts = [f"{tasks[state]:,} {state}" for state in ("done", "failed", "running", "waiting")]
    if tasks["cancelled"]:
        parts.append(f"{tasks['cancelled']:,} cancelled")
    if snapshot["more_to_come"]:
        parts.append("more to come")
    if snapshot["rate"]:
        parts.append(describe_rate(snapshot["rate"]))
    if snapshot["seconds_left"]:
        parts.append(f"{duration(snapshot['seconds_left'])} left")
    yield f"Tasks: {', '.join(parts)}"
    yield ""
    yield from _nodes(nodes) if nodes else ["No node is connected."]
    yield ""
    yield from table(
        ["QUEUE", ">READY", ">DELAYED", ">RUNNING", ">BURIED", "WHY THEY WAIT"],
        (
            [q["name"], q["ready"], q["delayed"], q["running"], q["buried"], q["reason"] or "paused" * q["paused"]]
            for q in snapshot["queues"]
        ),
    )
    yield from failures(snapshot["failures"], _TRACEBACKS_IN_STATUS)


def _nodes(nodes: list[dict[str, Any]]) -> Iterator[str]:
    yield from table(
        [">NODE", "HOST", "STATE", ">CPUS", ">GPUS", ">DONE", ">ERRORS", "GROUPS"],
        (
            [*map(n.get, ("number", "host", "state", "cpus", "gpus", "done", "failed_attempts")), " ".join(n["groups"])]
            for n in nodes
        ),
    )
    running = [
        [str(task["id"]), node["number"], duration(task["seconds"]), task["attempt"], task["note"]]
        for node in nodes
        for task in node["running"]
    ]
    if running:
        yield ""
        yield from table([">RUNNING", ">NODE", ">FOR", ">ATTEMPT", "NOTE"], running)


def failures(groups: list[dict[str, Any]], tracebacks: int | None = None) -> Iterator[str]:
    """Only the first few `tracebacks` are shown, if a number is given."""
    for place, group in enumerate(groups):
        where = f" on {group['host']}" if group["host"] else ""
        yield ""
        yield printable(f"{counted(group['count'], 'failure')} like {group['task']}{where}: {group['error']}")
        if tracebacks is None or place < tracebacks:
            yield from _indented(group["traceback"])


def jobs(listed: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each job, and then the first traceback that any has."""
    yield from table(
        [">ID", "STATE", "NOTE", "ERROR"],
        ([str(job["id"]), job["state"], job["note"], _last_line(job.get("error") or "")] for job in listed),
    )
    if failed := next((job for job in listed if "\n" in (job.get("error") or "").strip()), None):
        yield ""
        yield f"Job {failed['id']} failed as follows; --json has every job's error."
        yield from _indented(failed["error"])


def history(rows: Iterable[dict[str, Any]], *, lives: bool = True) -> Iterator[str]:
    """A line for each task and for each of its earlier attempts, and then the failures, grouped."""
    groups = FailureGroups()
    line = "{:>9}  {:9}  {:14}  {:>11}  {:>11}  {:12}  {}".format
    if lives:
        yield line("TASK", "STATE", "ADDED", "WAITED", "RAN", "HOST", "NOTE")
    for row in rows:
        number, count, note, started = row["id"], row.get("count", 1), row["note"] or "", row["started"]
        if row["state"] == "failed":
            groups.add(_failure(row), number, count)
        if lives:
            span = f"{number}-{number + count - 1}" if count > 1 else number
            times = (duration(started - row["added"]), duration(row["ended"] - started)) if row["host"] else ("", "")
            yield printable(line(span, row["state"], _moment(row["added"]), *times, row["host"] or "", note).rstrip())
            for when, host, what in row["events"]:
                yield printable(f"{'':22}{_moment(when)}  an attempt on {host} ended: {_cell(what)}")
    yield from failures(groups.describe())


def processes(records: list[Record]) -> Iterator[str]:
    return table(
        [">PID", "KIND", "STATE", "STARTED", "URI", "COMMAND"],
        (
            [str(r.pid), r.kind, "running" if r.running else "gone", _moment(r.started), r.uri, " ".join(r.command)]
            for r in records
        ),
    )


def _failure(row: dict[str, Any]) -> Failure:
    type_name, _, message = (row["error"] or "").partition(": ")
    task = f"task {row['id']}" + (f" ({row['note']})" if row["note"] else "")
    return Failure("raised", type_name, message, row["traceback"] or "", row["host"] or "", task)


def _moment(unix_time: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(unix_time))


def _indented(traceback: str) -> Iterator[str]:
    return (f"    {printable(line.expandtabs())}" for line in traceback.strip("\n").splitlines())


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


def _cell(value: object) -> str:
    text = f"{value:,}" if isinstance(value, int) else printable(str(value or ""))
    return text if len(text) <= _LONGEST_CELL or text.startswith("PYRO:") else text[: _LONGEST_CELL - 3] + "..."
