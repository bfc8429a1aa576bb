"""Files that travel between nodes and the server."""

import argparse
from pathlib import Path

from pyqs.definition.runner import Runner
from pyqs.errors import UsageError
from pyqs.files.desk import DEFAULT_DIRECTORY, FileDesk


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files that tasks send").add_argument
    add("--file-directory", metavar="DIR", help=f"where they arrive ({DEFAULT_DIRECTORY}); made when the first does")
    add("--sftp-host", metavar="HOST[:PORT]", help="nodes send them to DIR on this storage host instead")
    add("--sftp-user", metavar="USER", help="as whom nodes log in there")


def attach(runner: Runner, options: argparse.Namespace) -> None:
    if options.sftp_user and not options.sftp_host:
        raise UsageError("--sftp-user needs --sftp-host")
    hub = runner.hub
    directory = Path(options.file_directory) if options.file_directory else None
    storage = (options.sftp_host, options.sftp_user) if options.sftp_host else None
    desk = FileDesk(hub.loop, hub.methods, hub.welcome, directory, storage)
    hub.before_delivery.append(desk.tasks_ended)
    hub.on_close.append(desk.close)
    runner.server.file_directory = desk.directory
