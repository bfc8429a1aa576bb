"""Going on in the background, beyond the end of the login session."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable


def detach(output: str | os.PathLike[str] | None) -> Callable[[], None]:
    """Fork; call this before any thread is started.

    The command that the user typed waits until the returned function is called, so it shows start-up errors
    and ends with their status. From then on, output goes to the file `output`, or nowhere.
    """
    ready, say_ready = os.pipe()
    if pid := os.fork():
        os.close(say_ready)
        os._exit(_wait_for(pid, ready))
    os.close(ready)
    os.setsid()

    def let_go() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        with open(os.devnull) as nothing, open(output or os.devnull, "a") as file:
            for source, fd in (nothing, 0), (file, 1), (file, 2):
                os.dup2(source.fileno(), fd)
        os.write(say_ready, b"!")
        os.close(say_ready)

    return let_go


def _wait_for(pid: int, ready: int) -> int:
    """It has left the terminal's session already, so Ctrl-C reaches it only through us."""

    def pass_on(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, pass_on)
    if os.read(ready, 1):
        return 0
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if status >= 0 else 128 - status
