"""What the benchmarks share: timing, tables, and the commands beside this Python."""

import atexit
import compileall
import contextlib
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent


def timed(action):
    """(seconds, value) of one call."""
    started = time.perf_counter()
    value = action()
    return time.perf_counter() - started, value


def median_of(rounds, measure):
    return statistics.median(measure() for _ in range(rounds))


def check(condition, what):
    """A benchmark with a wrong result has measured nothing."""
    if not condition:
        sys.exit(f"wrong result: {what}")


def figure(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *([figure(cell) for cell in row] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def use_scratch_home():
    """Keep benchmarks out of the user's own directories, and time imports as they are once installed."""
    home = tempfile.mkdtemp(prefix="pyqs-profile-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.environ["PYQS_HOME"] = home
    compileall.compile_dir(importlib.util.find_spec("pyqs").submodule_search_locations[0], quiet=1)
    return Path(home)


@contextlib.contextmanager
def server(*arguments, workers=2, node_flags=()):
    """`pyqs-server` on a free TCP port, with a `pyqs-node`. Gives (process, URI)."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            return process

        uri = Path(folder, "uri")
        process = start(BIN / "pyqs-server", "-p", 0, "--uri-file", uri, "--log-level", "error", *arguments)
        while not uri.exists():
            check(process.poll() is None, "the server did not start")
            time.sleep(0.005)
        if workers:
            start(BIN / "pyqs-node", uri.read_text().strip(), "-P", workers, "--log-level", "critical", *node_flags)
        yield process, uri.read_text().strip()
