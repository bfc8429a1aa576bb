"""Small tasks for tests. Workers import this, so it imports little."""

import ctypes
import os
import time
from pathlib import Path


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def wait(self, value=None):
        """In a task: sign in, wait for `open`, and return `value`."""
        self.sign(value)
        while not (self.folder / "open").exists():
            time.sleep(0.005)
        return value

    def hold_the_gil(self, value=None):
        """In a task: sign in, and stay in C code with the GIL held until killed."""
        self.sign(value)
        ctypes.PyDLL(None).sleep(600)

    def sign(self, value=None):
        with (self.folder / "arrivals").open("a") as file:
            file.write(f"{os.getpid()} {value}\n")
        return value

    def open(self):
        (self.folder / "open").touch()

    @property
    def arrivals(self):
        """(pid, str(value)) of each task that has signed in."""
        path = self.folder / "arrivals"
        lines = path.read_text().splitlines() if path.exists() else []
        return [(int(pid), value) for pid, value in (line.split(" ", 1) for line in lines)]

    @property
    def values(self):
        return [value for _, value in self.arrivals]


def echo(value=None):
    return value


def add(*values):
    return sum(values)


def fail(error):
    raise error


def segfault():
    ctypes.string_at(0)
