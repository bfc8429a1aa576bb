"""Tasks for the tests of files."""

import os
import signal
from pathlib import Path

import pyqs


def send_text(text, name="out.txt", **options):
    path = pyqs.Temporary.file(name)
    path.write_text(text)
    return pyqs.Transfer.enqueue(path, **options)


def send_then(trouble, marker, **options):
    """Meets that trouble at the first attempt only."""
    first = not os.path.exists(marker)
    Path(marker).touch()
    name = send_text("first" if first else "second", **options)
    if first and trouble == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if first and trouble == "raise":
        raise ValueError("first attempt")
    return (yield_nothing() if first else name) if trouble == "unpicklable" else name


def yield_nothing():
    yield


def contents(path):
    """A file's bytes, or a dict of all that a folder holds."""
    path = Path(path)
    return {child.name: contents(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()


def make_tree(folder):
    (folder / "deep" / "empty").mkdir(parents=True)
    (folder / "deep" / "large.bin").write_bytes(os.urandom(2_500_000))
    (folder / "nothing").touch(0o600)
    (folder / "é $(x) 'y'\n.sh").touch(0o700)
    (folder / "link").symlink_to("deep/large.bin")
    return folder
