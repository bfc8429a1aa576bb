"""pyqs-server"""

import argparse
import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from pyqs.cli.common import (
    add_log_level,
    log,
    log_to_file,
    make_parser,
    process_count,
    run_command,
    split_at_dashes,
)
from pyqs.cli.detach import detach
from pyqs.cli.features import FEATURES, gateways
from pyqs.config import DEFAULT_PORT, GRACE
from pyqs.definition.loading import Definition, load
from pyqs.definition.runner import Runner
from pyqs.errors import Error, UsageError
from pyqs.launch.description import Node
from pyqs.launch.fleet import Fleet
from pyqs.launch.launcher import Target
from pyqs.server.hub import Hub
from pyqs.wire.acl import AccessList
from pyqs.wire.address import LOOPBACK, Address

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_DESCRIPTORS = 65536
_EVERY_INTERFACE = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}


def main() -> int:
    return run_command("pyqs-server", _run)


def server_parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "pyqs-server", "Run a definition: hand its tasks to nodes, and call its hooks.", add_help=False
    )
    parser.usage = "%(prog)s [FILE ...] [options] [-- ARGS]"
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="definition files; ARGS are the definition's own options")
    add("-h", "--help", action="store_true", help="show this help, and the definition's own options")
    add("-p", "--port", type=int, default=DEFAULT_PORT, help=f"({DEFAULT_PORT}); 0 picks a free one")
    add("--host", default=LOOPBACK, help=f"the address to listen on ({LOOPBACK})")
    add("-u", "--unix", metavar="PATH", help="listen on this unix socket instead")
    add("--uri-file", metavar="PATH", help="write the URI here once listening")
    add("--key", metavar="FILE", help="the key that peers must have (this user's own)")
    add("--acl", metavar="FILE", help="allow and deny addresses, beyond the key")
    add("--execute-node", type=process_count, metavar="N", help="also run N worker processes here, or auto")
    add("--serve", action="store_true", help="stay up when the work runs out (implied with no FILE)")
    add(
        "--grace",
        type=float,
        default=GRACE,
        metavar="SECONDS",
        help=f"how long a silent node keeps its tasks ({GRACE:g})",
    )
    add("--detach", action="store_true", help="go on in the background; output goes to the --log-file")
    add("--pid-file", metavar="PATH", help="write the process id here")
    add("--log-file", metavar="PATH", help="also keep messages here")
    add_log_level(parser)
    for feature in FEATURES:
        feature.add_arguments(parser)
    return parser


def _run(argv: list[str]) -> int:
    own, theirs = split_at_dashes(argv)
    parser = server_parser()
    given = parser.parse_intermixed_args(own)
    if given.help and not given.files:
        parser.print_help()
        return 0
    definition = load(given.files)
    if given.help:
        parser.print_help()
        if definition.add_options:
            print(f"\nThe definition's own options:\n{definition.parser().format_help()}", end="")
        return 0
    options = _with_defaults(parser, own, definition.options)
    options.definition, options.definition_arguments = definition, theirs
    return _serve(definition, options, definition.parser().parse_args(theirs))


def _with_defaults(parser: argparse.ArgumentParser, argv: list[str], defaults: dict[str, Any]) -> argparse.Namespace:
    """A flag comes first, then the definition's option, then our default."""
    known = vars(parser.parse_intermixed_args([])).keys() - {"files", "help"}
    if unknown := defaults.keys() - known:
        raise UsageError(f"define_server has no option {unknown.pop()!r}; there are {', '.join(sorted(known))}")
    if any(word.startswith(("-p", "--port")) for word in argv):
        defaults = defaults | {"unix": None}
    parser.set_defaults(**defaults)
    options = parser.parse_intermixed_args(argv)
    if not options.grace > 0:
        raise UsageError(f"--grace must be a positive number of seconds, not {options.grace:g}")
    return options


def _serve(definition: Definition, options: argparse.Namespace, args: argparse.Namespace) -> int:
    gateways.switch_user(options.user)  # before any key, log or journal is opened
    _allow_many_connections()
    log.setLevel(options.log_level.upper())
    if options.log_file and not options.detach:
        log_to_file(options.log_file)
    let_go = detach(options.log_file) if options.detach else None
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a kill must not lose printed results
    address = Address(path=os.path.abspath(options.unix)) if options.unix else Address(options.host, options.port)
    offline = getattr(options, "test", None) is not None
    acl = AccessList.read(options.acl) if options.acl else None
    hub = Hub(None if offline else address, options.key and os.path.abspath(options.key), acl, options.grace)
    runner = Runner(hub, serve=options.serve or not definition.files)
    hub.start(listening=False)
    try:
        for feature in FEATURES:
            feature.attach(runner, options)
        if options.pid_file:
            _announce(options.pid_file, str(os.getpid()))
        if not offline:
            runner.server.uri = _dialled_from_outside(hub.address).uri
            runner.on_started.append(lambda: _open_doors(runner, options))
        if let_go:
            runner.on_started.append(let_go)
        if options.execute_node and not offline:
            runner.on_started.append(lambda: _start_node(runner, options.execute_node))
    except BaseException:
        runner.closing.close()
        hub.close()
        raise
    hub.listen()
    # Tasks make many objects and no cycles. At its default pace, the collector would take a quarter of the time.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, lambda *_: runner.terminate())
    return runner.run(definition.main, args)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than the one that it shows
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _open_doors(runner: Runner, options: argparse.Namespace) -> None:
    if options.uri_file:
        _announce(options.uri_file, runner.server.uri)
    if options.execute_node or options.uri_file:
        log.info("listening at %s", runner.server.uri)
    else:
        log.warning("listening; start a node with: pyqs-node %s", runner.server.uri)


def _start_node(runner: Runner, processes: int) -> None:
    hub = runner.hub

    def on_all_lost(error: Error) -> None:
        if not hub.loop.call(lambda: hub.dispatcher.nodes or hub.nodes.are_dismissed):
            runner.stop(error)

    address = hub.address._replace(host=_EVERY_INTERFACE.get(hub.address.host, hub.address.host))
    fleet = Fleet(Target(address, hub.key, hub.node_died, hub.has_work), on_all_lost)
    runner.closing.callback(fleet.stop)
    fleet.add(Node(processes=processes))


def _dialled_from_outside(address: Address) -> Address:
    everywhere = not address.path and address.host in _EVERY_INTERFACE
    return address._replace(host=socket.gethostname()) if everywhere else address


def _announce(file: str, text: str) -> None:
    """Write a file that appears whole, since others wait for it."""
    path = Path(file)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text + "\n")
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
