"""A node on this machine."""

import contextlib
import logging
import math
import os
import shutil
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pyqs.errors import Error
from pyqs.launch.description import Node
from pyqs.launch.launcher import Restarts, Target
from pyqs.node.signals import describe_exit

log = logging.getLogger("pyqs")

_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def start_python(place: Node, code: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run `code`, which may import pyqs, with the `directory`, `python`, `setup`, `env` and `nice` of `place`."""
    # -P keeps a `random.py` in the current directory from shadowing what we import.
    command = [os.path.expanduser(place.python or sys.executable), "-P", "-c"]
    command += [f"import sys; sys.path.append(sys.argv.pop()); {code}", *arguments, _PACKAGE_HOME]
    if place.nice:
        command = ["nice", "-n", str(place.nice), *command]
    if place.setup:
        shell = shutil.which("bash") or "sh"  # as on a remote host: `source` is no command of sh
        setup = place.setup.replace("\r\n", "\n")
        command = [shell, "-ec", f'{{\n{setup}\n}} </dev/null\nexec "$@"', "setup", *command]
    try:
        return subprocess.Popen(
            command,
            cwd=place.directory and os.path.expanduser(place.directory),
            env={**os.environ, **(place.env or {})},
            start_new_session=True,  # Ctrl-C reaches the owner alone, which then ends the run in order
            **options,
        )
    except OSError as error:
        raise Error(f"cannot start it: {error}") from None


class LocalLauncher:
    def __init__(self, node: Node, target: Target) -> None:
        self.name = f"the local node {target.name_of(node) or ''}".rstrip()
        self._node, self._target = node, target
        self._lock = threading.Lock()
        self._stopping = False
        self._failure: Error | None = None
        self._spawn()  # at once, so that the node's imports overlap with the caller's
        _launchers.add(self)

    def run(self, on_up: Callable[[], None]) -> None:
        restarts = Restarts()
        while not self._failure:
            on_up()
            status = self._process.wait()
            self._target.node_died(self._id)
            with self._lock:
                self._cut_lifeline()
                if self._stopping or status == 0:
                    return
                if status > 0 or not restarts.allow_another():
                    raise Error(f"it {describe_exit(status)}")
                log.warning("%s %s; starting another", self.name, describe_exit(status))
                self._spawn()
        raise self._failure

    def stop(self) -> None:
        with self._lock:
            if self._failure:
                return
            self._stopping = True
            self._cut_lifeline()

    def kill(self) -> None:
        if not self._failure:
            self._process.kill()

    def _spawn(self) -> None:
        node, target = self._node, self._target
        settings = node.settings(target.address.uri, target.key)
        if not (node.python or node.setup or "PYTHONPATH" in (node.env or {})):  # these choose their own packages
            settings.path = [os.path.abspath(folder) for folder in sys.path]
        settings.lifeline = True
        settings.leftovers = target.leftovers
        if target.is_ours:
            settings.patience = math.inf  # the lifeline says when the owner is gone
        self._id = settings.id
        output = target.output(node)
        code = "import pyqs.node.__main__"
        try:
            self._process = start_python(node, code, stdin=subprocess.PIPE, stdout=output, stderr=output)
        except Error as error:
            self._failure = error  # for `run` to raise, so that it holds up no other node
            return
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `run` will report how it ended
            self._process.stdin.write(settings.to_line())
            self._process.stdin.flush()

    def _cut_lifeline(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            # This tells the node that we are still alive, and will clean up ourselves.
            self._process.stdin.write(b"\n")
        with contextlib.suppress(OSError):
            self._process.stdin.close()


def _drop_lifelines() -> None:
    """A process that the user forks must not keep the nodes alive after their owner has been killed."""
    for launcher in _launchers:
        if not launcher._failure and (lifeline := launcher._process.stdin) and not lifeline.closed:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), lifeline.fileno(), inheritable=False)


_launchers: "weakref.WeakSet[LocalLauncher]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_lifelines)
