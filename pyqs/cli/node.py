"""pyqs-node"""

import argparse
import logging
import os
import sys
import time

from pyqs.cli.common import add_log_level, log, log_to_file, make_parser, process_count, run_command
from pyqs.config import PATIENCE
from pyqs.node.settings import NodeSettings
from pyqs.wire.address import Address


def main() -> int:
    return run_command("pyqs-node", _run)


def node_parser() -> argparse.ArgumentParser:
    parser = make_parser("pyqs-node", "Take tasks from a server and compute them.")
    add = parser.add_argument
    add("uri", metavar="URI", help="PYRO:pyqs@HOST:PORT, HOST:PORT, :PORT or PYRO:pyqs@./u:PATH")
    add("-l", "--load", action="append", default=[], metavar="FILE", help="import this in every worker first")
    add("-P", "--process", type=process_count, default=1, metavar="N", help="worker processes (1), or auto")
    add("--group", action="append", default=[], metavar="NAME", help="also take this group's tasks")
    add("--gpus", type=int, metavar="N", help="offer N GPUs (those in CUDA_VISIBLE_DEVICES)")
    add("--loadavg", type=float, metavar="MAX", help="rest while other people's load is at least MAX")
    add("--key", metavar="FILE", help="the server's key, as `pyqs-manage key` prints it (this user's own)")
    add(
        "--patience",
        type=float,
        default=PATIENCE,
        metavar="SECONDS",
        help=f"how long to try to reach a server ({PATIENCE})",
    )
    add("--log-prefix", metavar="PREFIX", help="also log to a file named PREFIX, the time and the process id")
    add("--log-stdout", action="store_true", help="log to standard output instead of standard error")
    add_log_level(parser)
    return parser


def _run(argv: list[str]) -> int:
    options = node_parser().parse_args(argv)
    address = Address.parse(options.uri)
    log.setLevel(options.log_level.upper())
    if options.log_stdout:
        log.handlers[:] = [logging.StreamHandler(sys.stdout)]
    if options.log_prefix:
        log_to_file(f"{options.log_prefix}_{time.strftime('%Y%m%d_%H%M%S')}_{os.getpid()}.log")
    key = options.key and os.path.abspath(options.key)
    if not address.path:
        from pyqs.wire import keys

        key = key or keys.default_key()
        keys.tls_context(key, server=False)  # so that a bad key is a wrong call, and not a reason to try again

    from pyqs.monitor.registry import recorded
    from pyqs.node.main import run

    settings = NodeSettings(
        uri=address.uri,
        key=key,
        processes=options.process,
        load=options.load,
        groups=options.group,
        gpus=options.gpus,
        loadavg=options.loadavg,
        patience=options.patience,
    )
    with recorded("node", address.uri, key):
        return run(settings)
