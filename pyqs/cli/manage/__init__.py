"""pyqs-manage

Each module here has `add_commands(add)`, and each command is a function of the parsed options.
"""

import argparse
import sys

from pyqs.cli.common import make_parser, run_command
from pyqs.cli.manage import local, looking, rerun, steering
from pyqs.cli.manage.finding import Command


def main() -> int:
    return run_command("pyqs-manage", _run)


def _run(argv: list[str]) -> int:
    parser = make_parser("pyqs-manage", "Look at and steer pyqs's servers.")
    parser.epilog = "Where you have one server running on this host, its URI can be left out."
    commands = parser.add_subparsers(metavar="COMMAND", required=True, prog=parser.prog)

    def add(name: str, command: Command, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(command=command)
        return own

    for module in looking, steering, rerun, local:
        module.add_commands(add)
    if argv and argv[0] in commands.choices:  # only a parser with no sub-commands lets flags stand between words
        options = commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    else:
        options = parser.parse_args(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status: int | None = options.command(options)
    sys.stdout.flush()  # here, where a reader that has left is no error
    return status or 0
