"""Who a peer is: enough to know whether it can share pickles with us, and whether it has died."""

import contextlib
import os
import socket
import sys
from typing import Any

import pyqs
from pyqs.errors import Refused

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def identity() -> dict[str, Any]:
    return {"pyqs": pyqs.__version__, "python": PYTHON, "machine": _machine(), "pid": os.getpid()}


def check_compatible(peer: dict[str, Any]) -> None:
    """Functions travel as bytecode, and that of another Python minor version crashes the interpreter."""
    if peer["python"] != PYTHON:
        raise Refused(f"the server runs Python ({PYTHON}) and this side {peer['python']}; use the same minor version")
    if peer["pyqs"] != pyqs.__version__:
        raise Refused(f"the server runs pyqs {pyqs.__version__} and this side {peer['pyqs']}; install the same version")


def is_known_dead(peer: dict[str, Any]) -> bool:
    """Only a process on this machine can be known to be dead. One elsewhere may just be cut off."""
    if peer["machine"] != _machine():
        return False
    try:
        os.kill(peer["pid"], 0)
        with open(f"/proc/{peer['pid']}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"  # dead, but not yet waited for
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()
