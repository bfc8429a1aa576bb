import contextlib
import os
import signal
import textwrap
import time

import psutil
import pytest
from hypothesis import settings

import pyqs
from tests.support import Program, is_alive, wait_until
from tests.tasks import Gate

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Fixtures that outlive one test stay out of the user's directories too."""
    os.environ["PYQS_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A private PYQS_HOME, which also marks the test's processes: none may outlive it."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PYQS_HOME", str(path))
    yield path
    deadline = time.monotonic() + 10
    while (left := _processes_of(path)) and time.monotonic() < deadline:
        psutil.wait_procs(left, timeout=0.05)
    described = [process.info["cmdline"] for process in left]
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert not described, "the test left processes behind"


def _processes_of(home):
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("PYQS_HOME") == str(home) and is_alive(process.pid)
    ]


@pytest.fixture
def write(tmp_path):
    """write(name, text) makes a file in the test's folder."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def start(tmp_path, home):
    """start("pyqs-server", ...) runs a command in the test's folder; it is killed when the test ends."""
    programs = []

    def start(name, *args, **options):
        programs.append(Program(tmp_path, len(programs), name, args, **options))
        return programs[-1]

    yield start
    for program in programs:
        program.process.kill()
        program.process.wait()
    assert not [program.stderr for program in programs if "internal error" in program.stderr]


@pytest.fixture
def script(write, start):
    """script(text) runs Python source as a user's script."""
    return lambda text, *args, **options: start("python", write("script.py", text), *args, **options)


@pytest.fixture
def serve(tmp_path, start):
    """serve(*flags) starts pyqs-server on a free port, and returns it with its `uri` once it listens."""

    def serve(*args, **options):
        uri_file = tmp_path / "uri"
        uri_file.unlink(missing_ok=True)
        server = start("pyqs-server", "--port", 0, "--uri-file", uri_file, *args, **options)
        wait_until(lambda: uri_file.exists() or server.status is not None, what="the server to listen")
        assert uri_file.exists(), server.stderr
        server.uri = uri_file.read_text().strip()
        return server

    return serve


@pytest.fixture
def cluster(home):
    """Two local workers. Whatever still runs when the test ends is killed."""
    cluster = pyqs.Cluster(2)
    yield cluster
    cluster.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


@pytest.fixture
def gate(tmp_path):
    """A gate at which tasks, in any process, wait until the test opens it."""
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
