"""What every command does alike: its parser, its messages and its exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pyqs
from pyqs.errors import Error, UsageError, exit_status

log = logging.getLogger("pyqs")

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def make_parser(prog: str, description: str, *, add_help: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description, add_help=add_help, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {pyqs.__version__}")
    return parser


def split_at_dashes(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command's own arguments, and those after `--`."""
    at = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:at]), list(argv[at + 1 :])


def process_count(text: str) -> int:
    if text.lower() == "auto":
        from pyqs.node.resources import usable_cores

        return usable_cores()
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of processes; give 1 or more, or auto")
    return int(text)


def add_log_level(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-level", type=str.lower, choices=LOG_LEVELS, default="warning", help="(warning)")


def log_to_file(path: str | os.PathLike[str]) -> None:
    """Keep pyqs's messages in a file too, with times."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the log {path}: {error.strerror}") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)


class _CurrentStderr(logging.StreamHandler):  # type: ignore[type-arg]
    """Follows `sys.stderr`, which a progress display may stand in for."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def run_command(prog: str, command: Callable[[list[str]], int]) -> int:
    """Give `command` the arguments, and turn whatever becomes of it into one message and an exit status."""
    handler = _CurrentStderr()
    handler.setFormatter(logging.Formatter(f"{prog}: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    try:
        return command(sys.argv[1:])
    except Error as error:
        log.error("%s", error)
        return exit_status(error)
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
