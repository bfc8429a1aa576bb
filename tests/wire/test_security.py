"""Who may connect, and what everybody else is told."""

import os
import socket
import stat

import pytest

import pyqs
from pyqs.errors import Refused, UsageError
from pyqs.wire import identity, keys
from pyqs.wire.acl import AccessList
from pyqs.wire.address import Address
from pyqs.wire.channel import Channel
from tests.support import wait_until


def one_line(program, status):
    assert program.wait().status == status, program.stderr
    (line,) = program.stderr.splitlines()
    return line


def test_by_default_it_listens_on_loopback_and_only_the_owner_has_the_key(serve, home):
    assert Address.parse(serve().uri).host == "127.0.0.1"
    assert stat.S_IMODE((home / "config" / "key.pem").stat().st_mode) == 0o600


def test_a_unix_socket_is_the_owners_alone_however_long_its_path(serve, tmp_path):
    path = tmp_path / ("long" * 30) / "socket"
    path.parent.mkdir()
    server = serve("-u", path, umask=0)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with Channel(Address.parse(server.uri)) as channel:
        assert channel.call("count_cpus") == 0


def test_a_node_with_another_key_is_refused_and_both_sides_say_so(serve, start, tmp_path):
    server = serve()
    (tmp_path / "other.pem").write_bytes(keys.make_key())
    assert "has another key" in one_line(start("pyqs-node", server.uri, "--key", "other.pem"), 1)
    wait_until(lambda: "does not have this server's key" in server.stderr)


def test_a_key_that_windows_has_saved_still_works(serve, home, tmp_path):
    server = serve()
    text = (home / "config" / "key.pem").read_text()
    (tmp_path / "copy.pem").write_text(f"\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    pyqs.connect(server.uri, key=tmp_path / "copy.pem").shutdown()


def test_plain_pyro_is_refused_and_silence_holds_nothing_up(serve):
    import Pyro5.api

    server = serve("--execute-node", 1)
    silent = [socket.create_connection(Address.parse(server.uri)[:2]) for _ in range(100)]
    with pytest.raises(Pyro5.errors.CommunicationError):
        Pyro5.api.Proxy(server.uri).count_cpus()
    with pyqs.connect(server.uri) as client:
        assert client.submit(abs, -1).result(30) == 1
    for sock in silent:
        sock.close()


def test_a_stock_pyro_client_with_the_key_is_served(serve, script, home):
    key = str(home / "config" / "key.pem")
    source = f"import Pyro5.api; print(Pyro5.api.Proxy({serve().uri!r}).count_cpus())"
    tls = {"PYRO_SSL": "1", "PYRO_SSL_CACERTS": key, "PYRO_SSL_CLIENTCERT": key}
    assert script(source, env=os.environ | tls).succeed() == "0\n"


def test_the_access_list_refuses_a_peer_that_has_the_key(serve, start, write):
    server = serve("--acl", write("acl", "deny all"))
    assert "access list" in one_line(start("pyqs-node", server.uri), 1)


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        ("", [True, True]),
        ("DENY all\r\n\r\nAllow 127.0.* # us", [True, False]),
        ("allow localhost", [True, False]),
        ("deny 127.0.0.0/16", [False, True]),
    ],
)
def test_access_lists(text, admitted):
    assert [AccessList(text).admits(host) for host in ("127.0.0.1", "127.9.0.1")] == admitted


def test_a_bad_access_list_names_its_line():
    with pytest.raises(UsageError, match="line 2"):
        AccessList("deny all\npermit me")


@pytest.mark.parametrize("other", [{"python": "cpython 2.7"}, {"pyqs": "0.0"}])
def test_another_python_or_pyqs_is_refused(serve, other):
    with Channel(Address.parse(serve().uri)) as channel, pytest.raises(Refused, match=next(iter(other.values()))):
        channel.call("open", "name", identity.identity() | other)


def test_wrong_calls_get_one_clear_line(serve, start, write):
    port = Address.parse(serve().uri).port
    for arguments, words in [
        (["pyqs-server", "-p", port], "already in use"),
        (["pyqs-server", "none.py"], "cannot read none.py"),
        (["pyqs-server", write("empty.py", "")], "defines no server"),
        (["pyqs-node", "druby://host"], "is not a server's URI"),
        (["pyqs-node", f":{port}", "-l", "none.py"], "there is no file none.py"),
        (["pyqs-node", f":{port}", "--key", "empty.py"], "it is not a pyqs key"),
    ]:
        assert words in one_line(start(*arguments), 2)


@pytest.mark.parametrize(
    "source", ["1 / 0", "import os, time\ntry: os.mkdir('first'); time.sleep(60)\nexcept OSError: pass\n1 / 0"]
)
def test_a_load_file_that_raises_ends_the_node(serve, start, write, source):
    node = start("pyqs-node", serve().uri, "-P", 2, "-l", write("bad.py", source)).wait()
    assert node.status == 2 and node.stderr.count("ZeroDivisionError") == 1
