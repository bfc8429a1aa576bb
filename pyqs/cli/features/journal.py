"""The journal of the definition's tasks."""

import argparse

from pyqs.definition.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the journal").add_argument
    add("--resume", action="store_true", help="take finished tasks from the journal of an earlier run")
    add("--force", action="store_true", help="resume although the code has changed")
    add("--journal", metavar="DIR", help="keep the journal here (the user's state directory)")
    add("--no-journal", action="store_true", help="keep none")
    add(
        "--fsync",
        type=float,
        metavar="MS",
        help="sync to disk every MS milliseconds; 0 is before each acknowledgement",
    )


def attach(runner: Runner, options: argparse.Namespace) -> None:
    pass
