"""initialize, key and process: the commands that need no server."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from pyqs.cli.manage.finding import AddCommand
from pyqs.client.progress import counted
from pyqs.errors import Error, UsageError
from pyqs.monitor import registry, text
from pyqs.wire.keys import default_key

_STOP_SECONDS = 60


def add_commands(add: AddCommand) -> None:
    process = add("process", _process, "list your runs on this host, stop one, or clear the records of dead ones")
    process.add_argument("action", nargs="?", choices=("list", "stop", "clear"), default="list", help="(list)")
    process.add_argument("pid", nargs="?", type=int, metavar="PID", help="the one to stop (your only run)")
    process.add_argument("--json", action="store_true", help="list as JSON")
    add("initialize", _initialize, "make your key and a sample file of hosts, unless they exist")
    add("key", _key, "print your key, for --key on another host")


def _initialize(options: argparse.Namespace) -> None:
    from pyqs.launch.hosts import write_sample

    try:
        print(f"key:   {default_key()}\nhosts: {write_sample()}")
    except OSError as error:
        raise Error(f"cannot write {error.filename}: {error.strerror}; set PYQS_HOME to a folder of yours") from None


def _key(options: argparse.Namespace) -> None:
    sys.stdout.write(Path(default_key()).read_text())


def _process(options: argparse.Namespace) -> None:
    if options.action == "stop":
        _stop(options.pid)
    elif options.pid is not None:
        raise UsageError(f"`process {options.action}` takes no process id")
    elif options.action == "clear":
        print(f"cleared {counted(registry.clear(), 'record')}")
    elif options.json:
        print(json.dumps([record._asdict() for record in registry.records()], indent=2))
    else:
        print(*text.processes(registry.records()), sep="\n")


def _stop(pid: int | None) -> None:
    running = _running()
    if pid is None:
        pid = _only_run(running)
    if not any(record.pid == pid for record in running):
        raise UsageError(f"process {pid} is not one of your runs on this host; `pyqs-manage process list` shows them")
    try:
        os.kill(pid, signal.SIGTERM)
    except PermissionError:
        raise Error(f"process {pid} belongs to another user") from None
    except ProcessLookupError:
        pass
    deadline = time.monotonic() + _STOP_SECONDS
    while any(record.pid == pid for record in _running()):
        if time.monotonic() > deadline:
            raise Error(f"process {pid} was asked to stop, and is still finishing after {_STOP_SECONDS} s")
        time.sleep(0.05)
    print(f"stopped {pid}")


def _only_run(running: list[registry.Record]) -> int:
    """A script with a `Cluster` is never meant, and a server that `pyqs-execute` started ends with it."""
    runs = [record for record in running if record.kind == "execute"]
    runs += [record for record in running if record.kind == "server" and record.place not in {r.place for r in runs}]
    if len(runs) != 1:
        listing = "".join(f"\n{line}" for line in text.processes(running)) if running else ""
        raise UsageError(f"give the id of the process to stop:{listing}" if running else "you have no run on this host")
    return runs[0].pid


def _running() -> list[registry.Record]:
    return [record for record in registry.records() if record.running]
