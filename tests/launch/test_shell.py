import contextlib
import socket
import subprocess
import sys

import pytest

from pyqs.errors import Error, Refused, Unreachable
from pyqs.launch.shell import Shell
from tests.support import require, wait_until
from tests.testbed.sshd import free_port

ODD = "a b'c\"d$e`f`\\g!h;*\n#é"
both_clients = pytest.mark.parametrize("client", ["ssh", "asyncssh"])


def output(node, command, given=b"", **options):
    pipe = Shell(node).run(command, **options)
    try:
        with contextlib.suppress(ConnectionError):  # a quick command has ended already
            pipe.sock.sendall(given)
            pipe.sock.shutdown(socket.SHUT_WR)
        with pipe.sock.makefile("rb") as stream:
            return stream.read(), pipe.wait(10)
    finally:
        pipe.close()


@both_clients
def test_bytes_status_and_stderr_come_through(sshd, client):
    said, data = [], bytes(range(256)) + b"\n~.\n"
    command = ["sh", "-c", "cat; echo oops >&2; exit 3"]
    assert output(sshd.node(ssh_client=client), command, data, on_stderr=said.append) == (data, 3)
    assert b"".join(said) == b"oops\n"


@pytest.mark.parametrize("shell", ["bash", "tcsh", "fish"])
def test_login_shells_greetings_and_odd_characters_do_no_harm(make_sshd, shell):
    sshd = make_sshd(shell=require(shell))
    login = sshd.folder / "login"
    login.write_text("printf 'Welcome\\n\\377no newline'\n" + login.read_text())
    (sshd.home / ODD).mkdir()
    node = sshd.node(directory=f"~/{ODD}", env={"ODD": ODD}, setup='echo noise\r\nexport MORE="$ODD+"\r\n', nice=3)
    code = "import os, sys; print(os.getcwd(), os.environ['MORE'], sys.argv[1], os.nice(0) >= 3, end='')"
    assert output(node, ["-c", code, ODD], python=True) == (f"{sshd.home / ODD} {ODD}+ {ODD} True".encode(), 0)


def test_a_python_of_another_version_is_passed_over(sshd, bare_python):
    (sshd.home / "python3").write_text("#!/bin/sh\nexit 1\n")
    (sshd.home / "python3").chmod(0o755)
    node = sshd.node(setup='PATH="$HOME:$PATH"')
    assert output(node, ["-c", "import sys; print(sys.executable)"], python=True) == (f"{bare_python}\n".encode(), 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"python": "/bin/false"}, f"no suitable Python.*3.{sys.version_info.minor}"),
        ({"python": "nowhere"}, "no suitable Python: nowhere"),
        ({"setup": "echo no such module; false; true"}, "`setup` failed\n +no such module"),
        ({"setup": "if '"}, "`setup` failed"),
        ({"directory": "missing"}, "cannot enter the directory missing"),
    ],
)
def test_a_failed_step_is_named(sshd, options, reason):
    with pytest.raises(Error, match=reason):
        Shell(sshd.node(**options)).run(["-V"], python=True)


@both_clients
def test_a_failed_login_is_named(sshd, client):
    wrong_key = sshd.folder / "wrong_hosts"
    wrong_key.write_text(f"testbed {(sshd.folder / 'client_key.pub').read_text()}")
    lax = {"StrictHostKeyChecking": "no"}
    for alias, kind, reason in [
        (sshd.alias("closed", Port=free_port()), Unreachable, "unreachable"),
        (sshd.alias("stranger", IdentityFile=sshd.folder / "host_key"), Refused, "login refused"),
        (sshd.alias("unknown", UserKnownHostsFile="/dev/null", **lax), Refused, "host key"),
        (sshd.alias("unchecked", UserKnownHostsFile="none", GlobalKnownHostsFile="none", **lax), Refused, "host key"),
        (sshd.alias("changed", UserKnownHostsFile=wrong_key, **lax), Refused, "host key"),
    ]:
        with pytest.raises(kind, match=reason):
            Shell(sshd.node(alias, ssh_client=client)).run(["true"])


@both_clients
def test_a_host_that_never_answers_is_given_up(sshd, client):
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unreachable, match="no login within"):
        node = sshd.node(sshd.alias("mute", Port=mute.getsockname()[1]), ssh_client=client)
        Shell(node).run(["true"], login_seconds=0.3)


@both_clients
def test_include_and_a_jump_host(make_sshd, client):
    jump, inner = make_sshd(forwarding=True), make_sshd()
    (jump.folder / "more").write_text(jump.entry("jump") + inner.entry("inner", ProxyJump="jump", RequestTTY="force"))
    jump.config.write_text(f"Include {jump.folder}/more\n")
    assert output(jump.node("inner", ssh_client=client), ["pwd"]) == (f"{inner.home}\n".encode(), 0)


def test_a_shared_connection_needs_no_login_of_its_own(sshd):
    control = sshd.folder / "control"
    master = subprocess.Popen(["ssh", "-F", sshd.config, "-MN", "-S", control, "testbed"])
    try:
        wait_until(control.exists)
        alias = sshd.alias("shared", ControlPath=control, IdentityFile=sshd.folder / "host_key")
        assert output(sshd.node(alias), ["cat"], b"in") == (b"in", 0)
    finally:
        master.terminate()
        master.wait()


def test_asyncssh_steps_in_where_there_is_no_ssh(sshd, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert output(sshd.node(), ["echo", "hello"]) == (b"hello\n", 0)
