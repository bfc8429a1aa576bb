import pytest

import pyqs
from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401


@pytest.fixture
def received(tmp_path):
    return tmp_path / "received"


@pytest.fixture
def cluster(received):
    with pyqs.Cluster(2, file_directory=received) as cluster:
        yield cluster


@pytest.fixture
def run_definition(write, start):
    """run_definition(text, *flags) starts a server with two workers of its own."""

    def run(text, *flags, **options):
        path = write("definition.py", text)
        return start("pyqs-server", path, "--port", 0, "--execute-node", 2, *flags, **options)

    return run
