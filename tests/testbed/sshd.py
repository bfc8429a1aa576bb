"""A private OpenSSH server on loopback, whose logins get an empty home and a Python with nothing installed."""

import contextlib
import getpass
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import psutil
import pytest

from pyqs import Node
from tests.support import require, wait_until

_PLUG = Path(__file__).with_name("plug.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def make_bare_python(folder):
    venv.create(folder, symlinks=True)
    return Path(folder) / "bin" / "python"


class Sshd:
    """`ssh -F sshd.config testbed` logs in, with `sshd.home` as the home directory and `sshd.tmp` for TMPDIR.

    `inside` is a `Namespace` to run in. Its SSH port is then the only way in, and there is no way out.
    """

    def __init__(self, python, *, inside=None, shell="/bin/sh", forwarding=False, env=None):
        program = require("sshd")
        self._folder = tempfile.TemporaryDirectory(prefix="sshd-")  # pytest's paths are too long for sockets
        folder = self.folder = Path(self._folder.name).resolve()
        self.home, self.tmp, self.config = folder / "home", folder / "tmp", folder / "ssh_config"
        self.port, self._inside = free_port(), inside
        self.home.mkdir()
        self.tmp.mkdir()
        for name in "host_key", "client_key":
            subprocess.run([require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        # PYQS_HOME marks the processes as the test's, so that any which it leaves behind are noticed.
        variables = {"HOME": self.home, "TMPDIR": self.tmp, "PATH": f"{python.parent}:/usr/bin:/bin", **(env or {})}
        exports = " ".join(shlex.quote(f"{name}={value}") for name, value in variables.items())
        (folder / "login").write_text(f'export {exports}\ncd\nexec {shell} -c "$SSH_ORIGINAL_COMMAND"\n')
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/client_key.pub
            PidFile {folder}/pid
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            StrictModes no
            PermitUserRC no
            DisableForwarding {"no" if forwarding else "yes"}
            SetEnv HOME={self.home} PYQS_HOME={os.environ["PYQS_HOME"]}
            ForceCommand exec /bin/sh {folder}/login
        """)
        (folder / "known_hosts").write_text(f"testbed {(folder / 'host_key.pub').read_text()}")
        self.config.write_text(self.entry("testbed"))
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # sshd confines itself to this folder
        self._command = [*(inside.enter if inside else ()), program, "-D", "-e", "-f", folder / "sshd_config"]
        self.start()

    def entry(self, alias, **changes):
        """A `Host` block that leads to this server."""
        options = {
            "HostName": "127.0.0.1",
            "Port": self.port,
            "User": getpass.getuser(),
            "IdentityFile": self.folder / "client_key",
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "HostKeyAlias": "testbed",
            "UserKnownHostsFile": self.folder / "known_hosts",
            "GlobalKnownHostsFile": "/dev/null",
        }
        if self._inside:
            options["ProxyCommand"] = shlex.join(
                [*self._inside.enter, sys.executable, "-S", str(_PLUG), str(self.port)]
            )
        options |= changes
        return f"Host {alias}\n" + "".join(f"    {name} {value}\n" for name, value in options.items())

    def alias(self, alias, **changes):
        """Add another name for the server to `config`."""
        self.config.write_text(self.config.read_text() + self.entry(alias, **changes))
        return alias

    def node(self, ssh="testbed", **options):
        return Node(ssh=ssh, ssh_config=str(self.config), **options)

    def start(self):
        pid_file, log = self.folder / "pid", self.folder / "log"
        pid_file.unlink(missing_ok=True)
        with log.open("a") as output:
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        wait_until(lambda: pid_file.exists() or self._process.poll() is not None, what="sshd to listen")
        assert pid_file.exists(), log.read_text()

    def connections(self):
        """The server's processes for the open connections."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if process.name().startswith("sshd") else []
        return found

    def drop_connections(self):
        _kill(self.connections())

    def stop(self):
        """Drop every connection and refuse new ones, until `start`."""
        if self._process.poll() is None:
            connections = self.connections()
            self._process.kill()
            self._process.wait()
            _kill(connections)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def make_sshd(home, bare_python):
    """make_sshd(**options of Sshd) starts a server for the length of the test."""
    require("ssh")
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Sshd(bare_python, **options))


@pytest.fixture
def sshd(make_sshd):
    return make_sshd()
