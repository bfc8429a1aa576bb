"""A node on this machine."""

import contextlib
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from pyqs.errors import Error
from pyqs.launch.description import Node
from pyqs.launch.launcher import Target
from pyqs.node.signals import describe_exit

log = logging.getLogger("pyqs")

_RESTARTS = 3  # in a row; a node that has lived for a minute starts the count again
_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# -P keeps a `random.py` in the current directory from shadowing what the node imports.
_START = ["-P", "-c", "import sys; sys.path.append(sys.argv.pop()); import pyqs.node.__main__", _PACKAGE_HOME]


class LocalLauncher:
    name = "the local node"

    def __init__(self, node: Node, target: Target) -> None:
        self._node, self._target = node, target
        self._lock = threading.Lock()
        self._stopping = False
        self._spawn()  # at once, so that the node's imports overlap with the caller's

    def run(self, on_up: Callable[[], None]) -> None:
        on_up()
        deaths = 0
        while True:
            born = time.monotonic()
            status = self._process.wait()
            self._target.node_died(self._id)
            with self._lock:
                self._cut_lifeline()
                if self._stopping or status == 0:
                    return
                deaths = deaths + 1 if time.monotonic() - born < 60 else 1
                if status > 0 or deaths > _RESTARTS:
                    raise Error(f"it {describe_exit(status)}")
                log.warning("%s %s; starting another", self.name, describe_exit(status))
                self._spawn()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._cut_lifeline()
        last_resort = threading.Timer(2, self._process.kill)
        last_resort.daemon = True
        last_resort.start()

    def _spawn(self) -> None:
        node, target = self._node, self._target
        settings = node.settings(target.address.uri, target.key)
        settings.path = [os.path.abspath(folder) for folder in sys.path]
        settings.lifeline = True
        settings.leftovers = target.leftovers
        settings.patience = math.inf  # the lifeline says when the owner is gone
        command = [os.fspath(node.python or sys.executable), *_START]
        if node.nice:
            command = ["nice", "-n", str(node.nice), *command]
        if node.setup:
            command = ["sh", "-ec", f'{{\n{node.setup}\n}} </dev/null\nexec "$@"', "sh", *command]
        self._id = settings.id
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                cwd=node.directory,
                env={**os.environ, **(node.env or {})},
                start_new_session=True,  # Ctrl-C reaches the owner alone, which then ends the run in order
            )
        except OSError as error:
            raise Error(f"cannot start {self.name}: {error}") from None
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `run` will report how it ended
            self._process.stdin.write(settings.to_line())
            self._process.stdin.flush()

    def _cut_lifeline(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            # Closing alone would go unnoticed while a process that the user forked holds a copy.
            self._process.stdin.write(b"\n")
        with contextlib.suppress(OSError):
            self._process.stdin.close()
