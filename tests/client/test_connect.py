import pytest

import pyqs
from pyqs.wire.address import Address
from tests.proxy import Proxy
from tests.support import is_alive, wait_until
from tests.tasks import echo


@pytest.fixture
def server(serve):
    return serve("--execute-node", 2)


def test_clients_get_their_own_results_and_share_the_space(server):
    with pyqs.connect(server.uri) as one, pyqs.connect(server.uri) as two:
        first, second = one.map(echo, range(2000)), two.map(str, range(2000))
        assert (list(first), list(second)) == (list(range(2000)), list(map(str, range(2000))))
        one.space.write(("note", "x" * 200_000, [1]))
        assert two.space.take(("note", None, None), timeout=30)[2] == [1]
        assert one.submit(len, b"x" * 3_000_000).result(30) == 3_000_000
    assert server.status is None


def test_a_client_survives_cut_links(server, gate):
    proxy = Proxy(Address.parse(server.uri).port)
    with pyqs.connect(f":{proxy.port}") as client:
        futures = []
        for number in range(300):
            futures.append(client.submit(gate.sign, number))
            if number % 60 == 0:
                futures[-1].result(30)
                proxy.cut()
        assert [future.result(30) for future in futures] == list(range(300))
    proxy.close()
    assert len(gate.arrivals) == 300


def test_the_tasks_of_a_client_that_is_gone_are_cancelled(server, script, gate):
    client = script(f"""
        import os, pyqs, time
        def work():
            open({str(gate.folder / "arrivals")!r}, "a").write(f"{{os.getpid()}} x\\n")
            time.sleep(600)
        pyqs.connect({server.uri!r}).submit(work).result()
    """)
    ((worker, _),) = wait_until(lambda: gate.arrivals)
    client.process.kill()
    wait_until(lambda: not is_alive(worker))


def test_a_client_hears_that_the_server_is_gone(server, gate):
    client = pyqs.connect(server.uri, patience=0.2)
    future = client.submit(gate.wait)
    wait_until(lambda: gate.arrivals)
    server.process.kill()
    with pytest.raises(pyqs.Error, match="cannot reach"):
        future.result(30)


def test_connecting_to_nothing_fails_at_once(tmp_path):
    with pytest.raises(ConnectionError, match="cannot reach a server"):
        pyqs.connect(f"PYRO:pyqs@./u:{tmp_path}/none")
