"""pyqs-ssh"""

import argparse
import contextlib
import dataclasses
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from pyqs.cli.common import log, make_parser, process_count, run_command, split_at_dashes
from pyqs.errors import Error, UsageError
from pyqs.execute.options import SENT_OPTIONS, ServerSpec
from pyqs.execute.plan import check_known
from pyqs.launch import hosts
from pyqs.launch.description import Node
from pyqs.launch.pipe import OnStderr, Pipe
from pyqs.launch.shell import Shell
from pyqs.wire.address import Address

_PLACE = ("ssh_config", "ssh_client", "directory", "python", "setup", "nice")
_PIECE = 1 << 16

_DESCRIBE_HOST = """
import importlib.metadata, os, platform, sys
cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
installed = [package.version for package in importlib.metadata.distributions(name="pyqs-cluster")]
print("host:", platform.node())
print("system:", platform.system(), platform.machine())
print("cores:", cores)
print("python:", sys.executable, platform.python_version())
print("pyqs:", installed[0] if installed else "not installed (only a server needs it)")
print("directory:", os.getcwd())
print("files:", *sorted(os.listdir()), sep="\\n  ")
"""


def main() -> int:
    return run_command("pyqs-ssh", _run)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("pyqs-ssh", "Try out SSH hosts, and start a server or a node on one.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, act: Callable[..., int], summary: str, rest: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(act=act, rest=rest)
        if name not in ("list", "show"):
            sub.usage = f"%(prog)s DEST [options] {rest and f'-- {rest}'}"
            add = sub.add_argument
            add("destination", metavar="DEST", help="[user@]host[:port], an alias, or a named host")
            add("-F", dest="ssh_config", metavar="SSH_CONFIG", help="as for ssh")
            add("--ssh-client", choices=("ssh", "asyncssh"), help="(ssh, if it is installed)")
            add("-d", "--directory", metavar="DIR", help="work in this directory there")
            add("--python", metavar="PATH", help="the Python there (one of this minor version is looked for)")
            add("--setup", metavar="TEXT", help="shell text to run first")
            add("--nice", type=int, metavar="N", help="run at this lower priority")
        return sub

    command("list", _list, "list the named hosts")
    command("show", _show, "show a named host's options").add_argument("name", metavar="NAME")
    command("environment", _environment, "show what pyqs finds on a host")
    command("execute", _execute, "run shell text, or a program with its arguments", "COMMAND")
    server = command("server", _server, "leave pyqs-server running there, on files from here", "ARGS")
    node = command("node", _node, "leave a node running there, for a server as it is dialled from here", "URI [ARGS]")
    for sub, name, where in (server, "server", "there"), (node, "node", "here"):
        folder = f"pyqs_{name}_log"
        sub.add_argument("-o", "--output", default=folder, metavar="DIR", help=f"keep its output {where} ({folder})")
    return parser


def _run(argv: list[str]) -> int:
    own, rest = split_at_dashes(argv)
    parser = _parser()
    given, stray = parser.parse_known_args(own)
    if stray and (rest or not given.rest):
        parser.error(f"unrecognized arguments: {' '.join(stray)}")
    if bool(rest) != bool(given.rest):
        raise UsageError(
            f"write: pyqs-ssh {given.command} DEST -- {given.rest}" if given.rest else "nothing may follow --"
        )
    return int(given.act(given, rest))


def _list(given: argparse.Namespace, rest: list[str]) -> int:
    named = hosts.named_hosts()
    for name in named:
        print(name)
    if not named:
        log.warning("no host is named in %s; `pyqs-manage initialize` writes a sample", hosts.hosts_file())
    return 0


def _show(given: argparse.Namespace, rest: list[str]) -> int:
    named = {name.lower(): options for name, options in hosts.named_hosts().items()}
    check_known("named host", [given.name.lower()], named)
    for option, value in named[given.name.lower()].items():
        print(f"{option}: {value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)}")
    hosts.resolve(Node(ssh=given.name))  # says what is wrong with its values
    return 0


def _environment(given: argparse.Namespace, rest: list[str]) -> int:
    shell = Shell(_place(given))
    return _relay(given, lambda errors: shell.run(["-P", "-c", _DESCRIBE_HOST], python=True, on_stderr=errors))


def _execute(given: argparse.Namespace, command: list[str]) -> int:
    def start(errors: OnStderr) -> Pipe:
        pipe = Shell(_place(given)).run(["sh", "-c", *command] if len(command) == 1 else command, on_stderr=errors)
        threading.Thread(target=_send_input, args=[pipe], daemon=True).start()
        return pipe

    return _relay(given, start)


def _server(given: argparse.Namespace, argv: list[str]) -> int:
    from pyqs.cli.server import server_parser
    from pyqs.execute.remote_server import ask_warden
    from pyqs.execute.shipment import pack

    flags, args = split_at_dashes(argv)
    parser = server_parser()
    parser.set_defaults(host=None)
    wanted = parser.parse_intermixed_args(flags)
    for file in wanted.files:
        flags.remove(file)
    options = {name: value for name in ("host", *SENT_OPTIONS) if (value := getattr(wanted, name)) is not None}
    request = {"leave": pack(ServerSpec(wanted.files, options, args)), "flags": flags, "output": given.output}
    place = _place(given)
    return _relay(given, lambda errors: ask_warden(Shell(place), place, request, errors))


def _node(given: argparse.Namespace, argv: list[str]) -> int:
    from pyqs.cli.execute import start
    from pyqs.cli.node import node_parser
    from pyqs.execute.run import OutsideServer

    parser = node_parser()
    parser.set_defaults(process=None, patience=None, log_level=None)
    [processes] = [action for action in parser._actions if action.dest == "process"]
    processes.type = lambda text: 0 if text.lower() == "auto" else process_count(text)  # cores are counted there
    wanted = parser.parse_args(argv)
    if wanted.log_prefix or wanted.log_stdout or wanted.log_level:
        raise UsageError("leave out the node's --log options; its messages are kept under --output")
    names = "load", "group", "gpus", "loadavg", "patience"
    node = _as_given(given, **{name: value for name in names if (value := getattr(wanted, name)) not in (None, [])})
    count = (hosts.resolve(node).processes or 1) if wanted.process is None else wanted.process or None
    server = OutsideServer(Address.parse(wanted.uri), wanted.key and os.path.abspath(wanted.key))
    return start(server, {given.destination: dataclasses.replace(node, processes=count)}, given.output, detached=True)


def _as_given(given: argparse.Namespace, **options: Any) -> Node:
    return Node(ssh=given.destination, **{name: getattr(given, name) for name in _PLACE}, **options)


def _place(given: argparse.Namespace) -> Node:
    return hosts.resolve(_as_given(given))


def _relay(given: argparse.Namespace, start: Callable[[OnStderr], Pipe]) -> int:
    """Show a remote command's output, and return its status."""
    errors: SimpleQueue[bytes] = SimpleQueue()  # held back until it runs, as a failure to start quotes them
    try:
        pipe = start(errors.put)
    except Error as error:
        raise type(error)(f"{given.destination}: {error}") from None

    def show_errors() -> None:
        while data := errors.get():
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()

    shower = threading.Thread(target=show_errors)
    shower.start()
    try:
        with contextlib.closing(pipe):
            with contextlib.suppress(ConnectionResetError):  # it has ended without reading all of its input
                while data := pipe.sock.recv(_PIECE):
                    sys.stdout.buffer.write(data)
                    sys.stdout.buffer.flush()
            status = pipe.wait() or 0
    finally:
        errors.put(b"")
        shower.join()
    return status if status >= 0 else 128 - status


def _send_input(pipe: Pipe) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, _PIECE):
            pipe.sock.sendall(data)
    with contextlib.suppress(OSError):
        pipe.sock.shutdown(socket.SHUT_WR)
