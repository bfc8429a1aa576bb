"""A worker process from its fork to its exit: the `--load` files, the `Worker`, and what a Python does as it ends."""

import atexit
import contextlib
import faulthandler
import importlib.util
import os
import sys
import threading
from pathlib import Path

from pyqs.node import board as at
from pyqs.node import output
from pyqs.node.board import Board
from pyqs.node.settings import NodeSettings
from pyqs.node.worker import Worker
from pyqs.packing.failures import user_traceback

CANNOT_LOAD = 78
"""The exit status of a worker that could not import a `--load` file."""


def complaint_of(node_scratch: str, number: int) -> Path:
    """Where such a worker says why. The supervisor shows the first, and ends the others before they can."""
    return Path(node_scratch, f"complaint-{number}")


def live(settings: NodeSettings, scratch: str, number: int, fds: list[int]) -> int:
    """Returns the exit status."""
    board_file, stdout, stderr, bell = fds
    board = Board(board_file)
    os.close(board_file)
    os.set_inheritable(bell, False)
    atexit._clear()
    worker = Worker(settings, scratch, number, board, bell)
    if settings.path:
        sys.path[:] = [*settings.path, *(folder for folder in sys.path if folder not in settings.path)]
    board.cells[at.PHASE] = at.LOADING
    for path in settings.load:
        try:
            _load(path)
        except BaseException as error:
            text = f"cannot load {path}:\n{user_traceback(error)}"
            complaint_of(scratch, number).write_text(text, errors="backslashreplace")
            return CANNOT_LOAD
    board.cells[at.PHASE] = at.IDLE
    output.capture(stdout, stderr, worker.running_task)
    faulthandler.enable(2, all_threads=False)
    worker.run()
    board.cells[at.PHASE] = at.IDLE
    threading._shutdown()  # type: ignore[attr-defined]  # waits for threads that tasks have started
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    return 0


def _load(path: str) -> None:
    name = os.path.splitext(os.path.basename(path))[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    if os.path.abspath(getattr(sys.modules.get(name), "__file__", None) or os.sep) != os.path.abspath(path):
        loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    with open(path, "rb") as file:
        vars(sys.modules[name])["__pyqs_source__"] = file.read()
