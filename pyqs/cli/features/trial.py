"""Test runs and profile runs."""

import argparse
import math
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from pyqs.definition.runner import Runner
from pyqs.errors import UsageError


class _Counting(NamedTuple):
    """What `--count` leaves in `options.test`: to the rest of the server, a count is a test run."""

    limit: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("test and profile runs")
    offline = group.add_mutually_exclusive_group().add_argument
    offline(
        "--test",
        nargs="?",
        type=_limit,
        const=math.inf,
        metavar="N",
        help="run the tasks, or N of them, and their hooks in this process, with no node and no network",
    )
    offline(
        "--count",
        dest="test",
        nargs="?",
        type=lambda text: _Counting(_limit(text)),
        const=_Counting(math.inf),
        metavar="N",
        help="only count the tasks, up to N",
    )
    group.add_argument("--profile", action="store_true", help="profile the tasks, and say where the time went")
    group.add_argument("--profile-to", metavar="DIR", help="do that, and write the files here (.)")


def attach(runner: Runner, options: argparse.Namespace) -> None:
    if options.test is not None:
        if not options.definition.files:
            raise UsageError("a test run needs a definition: pyqs-server FILE --test")
        # The main thread may never get back to the runner, to see that it was asked to stop.
        runner.on_started.append(lambda: signal.signal(signal.SIGTERM, signal.default_int_handler))
    profiling = options.profile or options.profile_to
    if isinstance(options.test, _Counting):
        if profiling:
            raise UsageError("--count runs no task, so there is nothing to profile; use --test")
        from pyqs.testing.counting import count_instead_of_running

        runner.on_started.append(lambda: runner.closing.callback(print, count))  # also if the count is interrupted
        count = count_instead_of_running(runner, options.test.limit)
        return
    if profiling:
        from pyqs.monitor.profile import Profile

        profile = Profile(runner, Path(options.profile_to or ""))
        runner.on_started.append(lambda: runner.closing.callback(lambda: _say(profile.finish())))
    if options.test is not None:
        from pyqs.testing.node import LocalNode

        report = LocalNode(runner, math.inf if options.test is True else options.test).report
        runner.on_started.append(lambda: runner.closing.callback(_say, report))


def _say(findings: object) -> None:
    """On standard error, so that the standard output is that of a real run."""
    print(findings, file=sys.stderr)


def _limit(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tasks; give 1 or more, and put FILE first")
    return int(text)
