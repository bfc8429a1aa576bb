import re
import subprocess

import pytest

from tests.gateways.clients import Beanstalk, Gearman, free_port, listens
from tests.support import require, wait_until


@pytest.fixture
def connect():
    """connect(Beanstalk, port) is a client that is closed when the test ends."""
    clients = []

    def connect(kind, port):
        clients.append(kind(port))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def gateways(serve, connect):
    """gateways(*flags) starts pyqs-server with both gateways. `after=server` takes over that one's ports."""

    def gateways(*flags, after=None, **options):
        beanstalk, gearman = (after.beanstalk_port, after.gearman_port) if after else (0, 0)
        server = serve("--beanstalk", beanstalk, "--gearman", gearman, *flags, **options)
        server.beanstalk_port, server.gearman_port = (
            int(wait_until(lambda name=name: re.search(rf"{name} on \S+:(\d+)", server.stderr))[1])
            for name in ("beanstalk", "gearman")
        )
        server.beanstalk = lambda: connect(Beanstalk, server.beanstalk_port)
        server.gearman = lambda: connect(Gearman, server.gearman_port)
        return server

    return gateways


@pytest.fixture
def program():
    """program("php", ...) starts a system program, with its output piped. It is killed when the test ends."""
    processes = []

    def program(name, *args):
        argv = [require(name), *map(str, args)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(argv, text=True, **pipes))
        return processes[-1]

    yield program
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run(program):
    """run("php", ...) is the output of a system program that must succeed."""

    def run(name, *args, input=""):
        process = program(name, *args)
        output, errors = process.communicate(input, timeout=60)
        assert process.returncode == 0, output + errors
        return output

    return run


@pytest.fixture
def original(program):
    """original("beanstalkd") or original("gearmand") starts the real server, and returns its port."""

    def original(name, *flags):
        port = free_port()
        if name == "gearmand":
            program(name, "-L", "127.0.0.1", "-p", port, "-t", 0, "-l", "none", "--verbose", "FATAL", *flags)
        else:
            program(name, "-l", "127.0.0.1", "-p", port, *flags)
        wait_until(lambda: listens(port), what=f"{name} to listen")
        return port

    return original
