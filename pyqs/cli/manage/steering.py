"""The commands that act on a live server. Each prints what the server has confirmed."""

import argparse
from functools import partial

from pyqs.cli.common import log
from pyqs.cli.manage.finding import URI_HELP, AddCommand, add_key, connect, split_uri, whole_number
from pyqs.client.progress import counted
from pyqs.errors import UsageError
from pyqs.monitor.text import printable
from pyqs.server.keeper import Action

_LARGEST_DATA = 64 * 1024 * 1024
_CONTROL_SECONDS = 300  # cancelling millions of tasks takes a while

_JOB_ACTIONS: dict[Action, tuple[str, str]] = {
    "cancel": ("cancelled", "end waiting and running jobs"),
    "retry": ("queued again", "queue failed jobs again (all of them)"),
    "purge": ("purged", "drop waiting and failed jobs, and let running ones finish"),
}
_QUEUE_ACTIONS: dict[Action, tuple[str, str]] = {
    "pause": ("paused", "start no more jobs of a queue (every queue)"),
    "resume": ("resumed", "undo pause (every queue)"),
}
_NODE_SIGNALS = {
    "node-sleep": "takes no more tasks until node-wake",
    "node-wake": "is awake",
    "node-exit-after-task": "ends once its running tasks have",
}


def add_commands(add: AddCommand) -> None:
    for action, (_, summary) in (_JOB_ACTIONS | _QUEUE_ACTIONS).items():
        parser = add(action, partial(_control, action), summary)
        ids = " [ID ...]" if action in _JOB_ACTIONS else ""
        parser.usage = f"%(prog)s [URI] [QUEUE]{ids} [options]"
        explained = "as status names it" + ("; ids with no queue are those of pyqs's own tasks" if ids else "")
        parser.add_argument("words", nargs="*", metavar="QUEUE", help=explained)
        add_key(parser)

    signal = add("signal", _signal, "end a server, or put a node to sleep, wake it or end it")
    signal.usage = f"%(prog)s [URI] server-exit\n       %(prog)s [URI] {{{','.join(_NODE_SIGNALS)}}} N"
    signal.add_argument("words", nargs="+", metavar="SIGNAL", help="N is the node's number in status")
    add_key(signal)

    send = add("send", _send, 'pass a text, or a file\'s bytes (up to 64 MiB), to the "process_data" hooks')
    send.add_argument("kind", choices=("string", "file"))
    send.add_argument("uri", nargs="?", metavar="URI", help=URI_HELP)
    send.add_argument("what", metavar="TEXT_OR_PATH")
    add_key(send)


def _control(action: Action, options: argparse.Namespace) -> int:
    uri, words = split_uri(options.words)
    queue = words.pop(0) if words and not words[0].isdecimal() else None
    if words and action in _QUEUE_ACTIONS:
        raise UsageError(f"{action} takes one queue, as `pyqs-manage status` names it, and no id")
    jobs = [whole_number(word, "the id of a job") for word in words]
    if not (queue or jobs) and action in ("cancel", "purge"):
        raise UsageError(f"say what to {action}: ids, or a whole queue, as in `pyqs-manage {action} tasks`")
    done, status = (_JOB_ACTIONS | _QUEUE_ACTIONS)[action][0], 0
    with connect(uri, options.key, _CONTROL_SECONDS) as channel:
        if not jobs:
            for name, count in channel.call("control_queue", action, queue).items():
                what = f"{done}, with {count:,} waiting" if action in _QUEUE_ACTIONS else f"{count:,} {done}"
                print(f"{printable(name)}: {what}")
        for job in dict.fromkeys(jobs):
            try:
                channel.call("control_job", action, queue, job)
                print(f"{job}: {done}")
            except UsageError as error:  # one that has just ended must not spare the rest
                log.error("%s", error)
                status = 2
    return status


def _signal(options: argparse.Namespace) -> None:
    uri, words = split_uri(options.words)
    match words:
        case ["server-exit"]:
            request: tuple[object, ...] = ("exit_server",)
            confirmation = "the server is stopping"
        case [signal, word] if signal in _NODE_SIGNALS:
            number = whole_number(word, "the number of a node; `pyqs-manage status` lists them")
            request, confirmation = ("signal_node", signal, number), f"node {number} {_NODE_SIGNALS[signal]}"
        case _:
            raise UsageError(f"the signals are server-exit, {', '.join(f'{name} N' for name in _NODE_SIGNALS)}")
    with connect(uri, options.key) as channel:
        channel.call(*request)  # type: ignore[arg-type]
    print(confirmation)


def _send(options: argparse.Namespace) -> None:
    if options.uri is None and options.what.upper().startswith("PYRO:"):
        raise UsageError(f"give the {'text' if options.kind == 'string' else 'file'} to send after the URI")
    data = options.what if options.kind == "string" else _read(options.what)
    with connect(options.uri, options.key) as channel:
        channel.call("send_data", data)
    print(f"sent {counted(len(data), 'character' if options.kind == 'string' else 'byte')}")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_DATA + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST_DATA:
        raise UsageError(f"{path} is larger than 64 MiB; copy it to the server's host, and send its path as a string")
    return data
