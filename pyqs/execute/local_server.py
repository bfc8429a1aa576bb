"""A `pyqs-server` on this machine, which does not outlive us."""

import contextlib
import dataclasses
import os
import signal
import subprocess
from pathlib import Path

from pyqs.errors import Error, UsageError
from pyqs.execute.options import ServerSpec
from pyqs.launch.local import start_python
from pyqs.monitor import registry
from pyqs.wire.address import Address

PYQS_SERVER = "sys.argv[0] = 'pyqs-server'; from pyqs.cli.server import main; sys.exit(main())"

# Its input ends only if we are killed. A process of its own can act even while a hook holds the server's GIL.
_MINDER = """
read line
kill "$1"
for second in 1 2 3 4 5; do sleep 1; kill -0 "$1" || exit; done
kill -s KILL -- "-$1"
"""


class LocalServer:
    def __init__(self, spec: ServerSpec, folder: Path, stdout: int, stderr: int, *, reads_input: bool) -> None:
        self.key: str | None = spec.options.get("key")
        self._uri_file = Path(spec.options.get("uri_file", folder / "uri"))
        with contextlib.suppress(OSError):
            self._uri_file.unlink()
        argv = dataclasses.replace(spec, options=spec.options | {"uri_file": self._uri_file}).argv()
        stdin = None if reads_input else subprocess.DEVNULL
        try:
            self._process = start_python(spec.place, PYQS_SERVER, *argv, stdin=stdin, stdout=stdout, stderr=stderr)
        except Error as error:
            raise UsageError(f"the server: {error}") from None
        self._minder = subprocess.Popen(
            ["sh", "-c", _MINDER, "pyqs-minder", str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait_for_address(self) -> Address | None:
        """None if it ends without having listened."""
        pause = 0.002
        while not self._uri_file.exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(pause)
                return None
            pause = min(1.05 * pause, 0.2)
        # Its record also knows what the definition has chosen, such as another key. Keeping one may have failed.
        with contextlib.suppress(OSError):
            for record in registry.records():
                if record.running and record.pid == self._process.pid:
                    self.key = record.key
                    return Address.parse(record.uri)
        return Address.parse(self._uri_file.read_text())

    def wait(self) -> int:
        status = self._process.wait()
        with self._minder:
            self._minder.kill()
        return status

    def signal(self, number: int) -> None:
        """SIGTERM lets a hook's own child processes finish. Other signals reach them too, as from a terminal."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.kill if number == signal.SIGTERM else os.killpg)(self._process.pid, number)
