import pytest

from tests.monitor.running import Served


@pytest.fixture
def served(write, serve, start, tmp_path):
    """served(body, *flags) runs `body` as a definition's main, on a server that stays up."""
    servers = []

    def served(body, *flags):
        servers.append(Served(body, flags, write, serve, start, tmp_path))
        return servers[-1]

    yield served
    for server in servers:
        server.stop()
