"""Going on in the background, beyond the end of the login session."""

import os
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
        os._exit(0 if os.read(ready, 1) else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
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
