"""--sftp-host"""

import getpass
import os
import re
import sys

import pytest

from tests.files.jobs import contents, make_tree
from tests.support import ROOT, require, wait_until

DEFINITION = """
    import os, pyqs
    from tests.files.jobs import send_text, send_then

    @pyqs.define_server
    def main(server, args):
        add = lambda *call, **options: server.queue.add(pyqs.Task(call[0], args=call[1:], **options))
        add(pyqs.Transfer.enqueue, "tree")
        add(send_then, "crash", "marker", retries=1)
        for text in "ab":
            add(send_text, text, "same")
"""


@pytest.fixture
def sshd(make_sshd):
    return make_sshd(forwarding=True)


@pytest.fixture
def run(run_definition, sshd, tmp_path, write):
    """The nodes' home knows the storage host as `store`, and `stranger` is a host with no known key."""
    folder = sshd.folder
    config = folder / "sshd_config"
    serving = f"Subsystem sftp internal-sftp\nForceCommand internal-sftp -d {sshd.home}"
    config.write_text(re.sub("ForceCommand .*", serving, config.read_text()))
    sshd.stop()
    sshd.start()
    key, other = ((folder / name).read_text() for name in ("host_key.pub", "client_key.pub"))
    write("home/.ssh/known_hosts", f"@cert-authority *.example {other}\n[127.0.0.1]:{sshd.port} {key}")
    write("home/.ssh/wrong_keys", f"[127.0.0.1]:{sshd.port} {other}")
    write("home/.ssh/revoked_keys", f"@revoked * {key}[127.0.0.1]:{sshd.port} {key}")
    files = {"store": "known_hosts", "stranger": "none", "impostor": "wrong_keys", "revoked": "revoked_keys"}
    write("bin/ssh", f'#!/bin/sh\nexec {require("ssh")} -F {sshd.config} "$@"').chmod(0o700)
    hosts = "Host behind\nProxyJump testbed\n" + "".join(
        f"Host {alias}\nUserKnownHostsFile ~/.ssh/{file}\n" for alias, file in files.items()
    )
    write("home/.ssh/config", f"{hosts}Host *\nHostName 127.0.0.1\nPort {sshd.port}\nIdentityFile {folder}/client_key")
    make_tree(tmp_path / "tree")
    env = os.environ | {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT), "SSH_AUTH_SOCK": ""}
    env["PATH"] = f"{tmp_path / 'bin'}:{env['PATH']}"
    return lambda *flags, text=DEFINITION: run_definition(text, *flags, env=env)


def test_files_go_to_the_storage_host(run, sshd, tmp_path):
    run("--sftp-host", "store", "--file-directory", "~/results/today").succeed()
    stored = contents(sshd.home / "results/today")
    assert {stored.pop("same"), stored.pop("same-2")} == {b"a", b"b"}
    assert stored == {"tree": contents(tmp_path / "tree"), "out.txt": b"second"}
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("host", ["store", "behind"])
def test_a_node_logs_in_again_after_a_break(run, sshd, tmp_path, host):
    text = """
        import os, time, pyqs
        from tests.files.jobs import send_text

        def task():
            send_text("before")
            open("sent", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)
            send_text("after")

        main = pyqs.define_server(lambda server, args: server.queue.add(pyqs.Task(task)))
    """
    server = run("--sftp-host", host, "--sftp-user", getpass.getuser(), text=text)
    wait_until(lambda: (tmp_path / "sent").exists() or server.status is not None)
    sshd.drop_connections()
    (tmp_path / "go").touch()
    server.succeed(20)
    assert contents(sshd.home / "pyqs_files") == {"out.txt": b"before", "out-2.txt": b"after"}


@pytest.mark.parametrize(
    ("host", "reason"), [("stranger", "known_hosts"), ("revoked", "known_hosts"), ("impostor", "does not match")]
)
def test_the_host_key_is_checked(run, sshd, host, reason):
    server = run("--sftp-host", host).wait()
    assert server.status == 1
    assert f"cannot log in to the storage host {host}" in server.stderr
    assert reason in server.stderr
    assert not os.listdir(sshd.home)


def test_a_node_without_paramiko_says_so(run_definition, write, tmp_path):
    write("hidden/paramiko.py", "raise ImportError")
    (tmp_path / "tree").touch()
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'hidden'}:{ROOT}"}
    server = run_definition(DEFINITION, "--sftp-host", "127.0.0.1:0", env=env).wait()
    assert server.status == 1
    assert f"needs paramiko on {os.uname().nodename}, in {os.path.dirname(sys.executable)}" in server.stderr


def test_a_node_says_when_it_joins_that_it_lacks_paramiko(serve, start, write):
    write("hidden/sitecustomize.py", "import sys; sys.modules['paramiko'] = None")
    server = serve("--sftp-host", "127.0.0.1:0")
    node = start("pyqs-node", server.uri, env=os.environ | {"PYTHONPATH": "hidden"})
    wait_until(lambda: "paramiko" in server.stderr + node.stderr, timeout=10)
    server.process.terminate()
    node.wait()


def test_a_user_needs_a_host(run_definition):
    server = run_definition("import pyqs\nmain = pyqs.define_server(lambda *_: None)", "--sftp-user", "me").wait()
    assert (server.status, server.stderr) == (2, "pyqs-server: --sftp-user needs --sftp-host\n")


def test_the_end_of_a_proxy_is_seen_at_once():
    from pyqs.files import sftp

    with sftp._through("true") as proxy:
        proxy.settimeout(10)
        assert proxy.recv(1) == b""
