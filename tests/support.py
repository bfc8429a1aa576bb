"""Helpers that every test may use."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def wait_until(condition, timeout=30, what=None):
    """The first true value of `condition()`; a test fails if none comes in time."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"still waiting after {timeout} s for {what or condition}")
        time.sleep(0.01)
    return value


def missing(reason):
    """Skip on a laptop, fail in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(program):
    """The path of a system program."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or missing(f"{program} is not installed")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """One of the installed commands, or `python`, with its output kept in files."""

    def __init__(self, folder, number, name, args, **options):
        self._out, self._err = (folder / f".{name}-{number}.{kind}" for kind in ("out", "err"))
        options = {"cwd": folder, "stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen([BIN / name, *map(str, args)], stdout=out, stderr=err, **options)
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def status(self):
        return self.process.poll()

    def wait(self, timeout=60):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"{self.process.args} still runs after {timeout} s:\n{self.stdout[-2000:]}\n{self.stderr}")
        return self

    def succeed(self, timeout=60):
        """Its standard output, once it has ended with status 0."""
        assert self.wait(timeout).status == 0, self.stderr
        return self.stdout

    def family(self):
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
