"""Running a command on a node's host, and saying why when that cannot be done."""

import contextlib
import os
import random
import re
import shutil
import threading
from collections.abc import Sequence

from pyqs.errors import Error, Refused, Unreachable
from pyqs.launch import script
from pyqs.launch.description import Node
from pyqs.launch.pipe import OnStderr, Pipe, ProcessPipe
from pyqs.launch.ssh.destination import Destination

LOGIN_SECONDS = 30.0

_ATTEMPTS = 6
# How sshd turns away logins beyond its MaxStartups, which many hosts behind one jump host soon reach.
_CROWDED = re.compile(r"(kex|ssh)_exchange_identification|Connection (lost|reset)|MaxStartups")
_HOST_KEY = re.compile(r"host key", re.IGNORECASE)
_DENIED = re.compile(r"Permission denied|authentication failures")


class Shell:
    """Starts commands where `node.ssh` says, or here if it says nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._cancelled = threading.Event()
        self._latest: Pipe | None = None

    def run(
        self,
        command: Sequence[str],
        *,
        python: bool = False,
        on_stderr: OnStderr | None = None,
        login_seconds: float = LOGIN_SECONDS,
    ) -> Pipe:
        """Start an argv, or with `python` the host's Python with these arguments. The caller closes the pipe.

        Greetings have been skipped: the first byte is the command's. It raises `Unreachable` where trying
        again may help, and another `Error` where it will not. The message does not name the host.
        """
        text = os.fsencode(script.script(self._node, command, python=python))
        attempt = 1
        while True:
            pipe = self._latest = self._open()
            try:
                if self._cancelled.is_set():
                    raise Unreachable("cancelled")
                self._prepare(pipe, text, login_seconds, on_stderr)
                return pipe
            except BaseException as error:
                pipe.close()
                crowded = isinstance(error, Unreachable) and _CROWDED.search(str(error))
                if not crowded or attempt == _ATTEMPTS or self._cancelled.wait(random.uniform(0.1, 0.4) * attempt):
                    raise
            attempt += 1

    def cancel(self) -> None:
        """From any thread: cut the latest pipe, and make `run` raise from now on."""
        self._cancelled.set()
        if self._latest:
            self._latest.cut()

    def _open(self) -> Pipe:
        node = self._node
        if node.ssh is None:
            return ProcessPipe(["/bin/sh", "-c", script.SHELL])
        config = os.path.expanduser(node.ssh_config) if node.ssh_config else None
        # The login shell, which may be tcsh or fish, sees only this. All else goes through standard input.
        where = Destination.parse(node.ssh), config, f"exec /bin/sh -c '{script.SHELL}'"
        if node.ssh_client == "ssh" or (node.ssh_client is None and shutil.which("ssh")):
            from pyqs.launch.ssh import program

            return program.open_pipe(*where)
        from pyqs.launch.ssh import library

        return library.open_pipe(*where)

    def _prepare(self, pipe: Pipe, text: bytes, login_seconds: float, on_stderr: OnStderr | None) -> None:
        def hear(data: bytes) -> None:
            pipe.stderr.add(data)
            if on_stderr:
                on_stderr(data)

        pipe.on_stderr = hear
        pipe.sock.settimeout(login_seconds)
        stage = None
        try:
            with contextlib.suppress(ConnectionError):  # what it has said tells why
                pipe.sock.sendall(text)
            while mark := read_mark(pipe):
                pipe.sock.settimeout(None)  # `setup` may take as long as it needs
                if mark == "ready":
                    return
                stage = mark
        except TimeoutError:
            raise Unreachable(f"unreachable: no login within {login_seconds:g} s") from None
        raise explain(self._node, pipe, stage)


def read_mark(pipe: Pipe) -> str | None:
    """The rest of the next marked line, or None at the end of the stream. Nothing past it is read."""
    with contextlib.suppress(ConnectionError), pipe.sock.makefile("rb", buffering=0) as stream:
        while line := stream.readline(65536):
            if line.startswith(script.MARK.encode()):
                return os.fsdecode(line[len(script.MARK) : -1])
    return None


def explain(node: Node, pipe: Pipe, stage: str | None) -> Error:
    """Why a pipe ended after that stage of the script."""
    status = pipe.wait(2)
    said = str(pipe.stderr)
    words = f"\n    {said}" if said else ""
    if stage and status != 255:
        return Error(f"{script.failure(node, stage)}{words}")
    if status not in (255, None) and status >= 0:
        return Error(f"its login shell would not run a command (status {status}){words}")
    if not stage and _HOST_KEY.search(said):
        return Refused(f"its host key is unknown or has changed; check it by logging in with ssh once{words}")
    if not stage and _DENIED.search(said):
        return Refused(f"login refused; ssh must get in without a question, by a key or a shared connection{words}")
    return Unreachable(f"unreachable{words}")
