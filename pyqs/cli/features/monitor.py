"""Progress, status and the dashboard."""

import argparse
import logging

from pyqs.cli.common import log
from pyqs.definition.runner import Runner
from pyqs.monitor.attach import watch
from pyqs.monitor.display import Display, reading_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("watching the run").add_argument
    add(
        "--dashboard",
        nargs="?",
        const=True,
        type=_port,
        metavar="PORT",
        help="serve a live page and Prometheus metrics on loopback (a free port)",
    )
    add("--no-progress", action="store_true", help="show no progress bar or lines")


def attach(runner: Runner, options: argparse.Namespace) -> None:
    if getattr(options, "test", None) is not None:  # a test run opens no port, and leaves the terminal to pdb
        return
    desk = watch(runner.hub, "server", options.dashboard, lambda: bool(runner.server.queue.generators))
    if desk.dashboard_url:
        log.log(max(log.level, logging.WARNING), "the dashboard is at %s", desk.dashboard_url)
    if not options.no_progress:
        display = runner.closing.enter_context(Display(plain=options.detach))
        runner.closing.callback(lambda: display.close(reading_of(desk.snapshot())))
        runner.on_started.append(lambda: display.watch(desk.snapshot))


def _port(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; put files before --dashboard")
    return int(text)
