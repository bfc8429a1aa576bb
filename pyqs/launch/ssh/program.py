"""The `ssh` program, which alone behaves exactly as the user's own `ssh host` does."""

import subprocess

from pyqs.errors import Error
from pyqs.launch.pipe import Pipe, ProcessPipe
from pyqs.launch.ssh.destination import Destination

_OPTIONS = [
    "BatchMode=yes",  # hosts start side by side, so none may ask a question
    "ClearAllForwardings=yes",
    "ControlMaster=no",  # use a shared connection, but never be the one that others depend on
    "ForwardX11=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ServerAliveInterval=10",  # a link can die during `setup` too, when nothing else is watching it
]


def open_pipe(destination: Destination, config: str | None, command: str) -> Pipe:
    flags = [f"-o{option}" for option in _OPTIONS]
    for flag, value in ("-F", config), ("-l", destination.user), ("-p", destination.port):
        flags += [flag, str(value)] if value else []
    if not _accepts_new_keys([*flags, "--", destination.host]):
        flags.append("-oStrictHostKeyChecking=yes")
    return ProcessPipe(["ssh", *flags, "--", destination.host, command])


def _accepts_new_keys(arguments: list[str]) -> bool:
    """`accept-new` still refuses a key that has changed, so it may stand. `no` may not."""
    try:
        settings = subprocess.run(["ssh", "-G", *arguments], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError as error:
        raise Error(f'cannot start ssh: {error.strerror}; install it, or use ssh_client="asyncssh"') from None
    return b"stricthostkeychecking accept-new" in settings.splitlines()
