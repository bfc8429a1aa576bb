"""Ending processes, and saying how they ended."""

import contextlib
import glob
import os
import signal


def describe_exit(status: int) -> str:
    """Words for a status as `subprocess` gives it: negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else "")


def kill_family(leader: int) -> None:
    """Kill a process group and, where /proc shows them, descendants that have left it."""
    family = [leader]
    for pid in family:
        for listing in glob.glob(f"/proc/{pid}/task/*/children"):
            with contextlib.suppress(OSError), open(listing) as children:
                family += map(int, children.read().split())
    for pid in [-leader, *family]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
