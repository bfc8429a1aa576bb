"""Gearman's text protocol. Its line endings are as uneven as gearmand's, since clients match them."""

import logging
import os
from collections.abc import Callable, Iterable

import pyqs
from pyqs.gateways.gearman import codec
from pyqs.gateways.gearman.broker import GearmanBroker
from pyqs.gateways.gearman.functions import LEVELS, Function, FunctionJob
from pyqs.space.queue import BURIED

OK = b"OK\r\n"


def answer(broker: GearmanBroker, words: list[bytes]) -> bytes:
    word, *arguments = words or [b""]
    if word.lower() not in _COMMANDS:
        return b"ERR UNKNOWN_COMMAND Unknown+server+command%b\r\n" % word
    return _COMMANDS[word.lower()](broker, arguments) or (
        b"ERR INVALID_ARGUMENTS An+incomplete+set+of+arguments+was+sent+to+this+command+%b\r\n" % word
    )


def _status(broker: GearmanBroker, _arguments: list[bytes]) -> bytes:
    return _listing(
        b"%b\t%d\t%d\t%d" % (name, sum(function.totals), len(function.running), _workers_of(function))
        for name, function in broker.queues.items()
    )


def _priority_status(broker: GearmanBroker, _arguments: list[bytes]) -> bytes:
    def row(function: Function) -> bytes:
        queued = function.totals.copy()
        for job in function.running:
            queued[job.level] -= 1
        return function.label + b"\t%d\t%d\t%d\t%d" % (*queued, _workers_of(function))

    return _listing(map(row, broker.queues.values()))


def _workers(broker: GearmanBroker, _arguments: list[bytes]) -> bytes:
    return _listing(
        b"%d %b %b :" % (session.descriptor, session.address.encode(), session.client_id)
        + b"".join(b" " + function.label for function in session.abilities)
        for session in broker.sessions
    )


def _show(broker: GearmanBroker, arguments: list[bytes]) -> bytes:
    def row(job: FunctionJob) -> bytes:
        abandoned = not (job.clients or job.background)
        return b"%b\t%d\t%d\t%d" % (broker.handle(job), job.losses, abandoned, job.background)

    jobs = (job for job in broker.jobs if job.state is not BURIED)
    match [word.lower() for word in arguments]:
        case [b"jobs"]:
            return _listing(map(row, jobs))
        case [b"unique", b"jobs"]:
            return _listing(job.unique for job in jobs if job.unique)
    return b"ERR UNKNOWN_SHOW_ARGUMENTS\r\n"


def _cancel(broker: GearmanBroker, arguments: list[bytes]) -> bytes | None:
    if (handle := _named(b"job", arguments)) is None:
        return None
    if (job := broker.find(handle)) is None:
        return b"ERR UNKNOWN_JOB\r\n"
    broker.cancel(job)
    return OK


def _max_queue(broker: GearmanBroker, arguments: list[bytes]) -> bytes | None:
    if not arguments:
        return None
    name, *words = arguments
    limits = [codec.number(word) for word in words]
    if (function := broker.queues.get(name)) is not None:
        function.limits = (limits * len(LEVELS) if len(limits) == 1 else limits + [0] * len(LEVELS))[: len(LEVELS)]
    return OK


def _create(broker: GearmanBroker, arguments: list[bytes]) -> bytes | None:
    if (name := _named(b"function", arguments)) is None:
        return None
    broker.open_queue(name)
    return OK


def _drop(broker: GearmanBroker, arguments: list[bytes]) -> bytes | None:
    if (name := _named(b"function", arguments)) is None:
        return None
    if (function := broker.queues.get(name)) is None:
        return b"ERR function not found\r\n"
    if _workers_of(function) or len(function):  # gearmand would strand the queued jobs
        return b"ERR there are still connected workers or executing clients\r\n"
    broker.drop_queue(function)
    return OK


def _verbose(_broker: GearmanBroker, _arguments: list[bytes]) -> bytes:
    return b"OK %b\n" % logging.getLevelName(logging.getLogger("pyqs").getEffectiveLevel()).encode()


_COMMANDS: dict[bytes, Callable[[GearmanBroker, list[bytes]], bytes | None]] = {
    b"status": _status,
    b"prioritystatus": _priority_status,
    b"workers": _workers,
    b"show": _show,
    b"cancel": _cancel,
    b"maxqueue": _max_queue,
    b"create": _create,
    b"drop": _drop,
    b"version": lambda *_: b"OK 1.1.20+pyqs.%b\n" % pyqs.__version__.encode(),
    b"getpid": lambda *_: b"OK %d\n" % os.getpid(),
    b"verbose": _verbose,
}


def _named(kind: bytes, arguments: list[bytes]) -> bytes | None:
    return arguments[1] if len(arguments) == 2 and arguments[0].lower() == kind else None


def _workers_of(function: Function) -> int:
    return len(function.workers) + function.handled


def _listing(rows: Iterable[bytes]) -> bytes:
    """Names may hold any byte, and must neither start a row of their own nor end the listing."""
    lines = (row.replace(b"\n", rb"\n").replace(b"\r", rb"\r") for row in rows)
    return b"".join(b"\\.\n" if line == b"." else line + b"\n" for line in lines) + b".\n"
