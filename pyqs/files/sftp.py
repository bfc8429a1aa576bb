"""A storage host, which a node logs in to by itself, as its own `~/.ssh` says."""

import contextlib
import functools
import logging
import os
import re
import shlex
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pyqs.errors import Error
from pyqs.files.disk import Disk, permissions
from pyqs.files.trees import Part

try:
    import paramiko
except ImportError:
    raise Error(f"--sftp-host needs paramiko on {os.uname().nodename}, in {sys.executable}; install it there") from None

T = TypeVar("T")

_SECONDS = 30
_ADDRESS = re.compile(r"(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")

logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs with tracebacks what it also raises


def connect(host: str, user: str | None, directory: str) -> tuple["SftpDisk", str]:
    """The disk, and the path on it. SFTP knows no `~`, but starts there."""
    return _disk(host, user), os.path.normpath(re.sub(r"^~(/|$)", "./", directory))


class SftpDisk(Disk):
    """A worker keeps one for all its tasks, and logs in again if the connection has broken."""

    def __init__(self, address: str, user: str | None) -> None:
        self._address, self._user = address, user
        self._client: paramiko.SSHClient | None = None
        self._sftp: paramiko.SFTPClient

    def describe(self, path: str) -> str:
        return f"{path} on {self._address}"

    def exists(self, path: str) -> bool:
        try:
            self._do(lambda sftp: sftp.lstat(path))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str) -> list[str]:
        return self._do(lambda sftp: sftp.listdir(folder))

    def make_folder(self, path: str) -> None:
        self._do(lambda sftp: sftp.mkdir(path))

    def write(self, folder: str, part: Part) -> None:
        path, mode, offset, data = part
        path = os.path.join(folder, path)

        def write_and_compare(sftp: paramiko.SFTPClient) -> None:
            with sftp.open(path, "r+" if offset else "w+", bufsize=0) as file:
                if not offset:
                    file.chmod(permissions(mode))
                file.set_pipelined()
                file.seek(offset)
                file.write(data)
                if data and b"".join(file.readv([(offset, len(data))])) != data:
                    raise OSError("what was written did not read back the same; is the disk full?")

        self._do((lambda sftp: sftp.mkdir(path, permissions(mode))) if stat.S_ISDIR(mode) else write_and_compare)

    def rename(self, old: str, new: str) -> None:
        self._do(lambda sftp: sftp.rename(old, new))

    def remove_empty(self, folder: str) -> None:
        self._do(lambda sftp: sftp.rmdir(folder))

    def remove(self, path: str) -> None:
        if not stat.S_ISDIR(self._do(lambda sftp: sftp.lstat(path)).st_mode or 0):
            self._do(lambda sftp: sftp.remove(path))
            return
        for name in self.list(path):
            self.remove(os.path.join(path, name))
        self.remove_empty(path)

    def _do(self, action: Callable[[paramiko.SFTPClient], T]) -> T:
        if self._client and self._is_connected():
            try:
                return action(self._sftp)
            except (OSError, EOFError, paramiko.SSHException) as error:
                if isinstance(error, OSError) and not isinstance(error, TimeoutError) and self._is_connected():
                    raise
        self._log_in()
        try:
            return action(self._sftp)
        except (EOFError, paramiko.SSHException) as error:
            raise OSError(f"the connection broke ({error})") from None

    def _is_connected(self) -> bool:
        channel = self._sftp.get_channel()
        return bool(channel and not channel.closed and not channel.eof_received)

    def _log_in(self) -> None:
        if self._client:
            self._client.close()
        self._client, client = None, paramiko.SSHClient()  # its default policy rejects a host that is not known
        try:
            client.connect(**_options(client, self._address, self._user))
            self._sftp = client.open_sftp()
        except (OSError, EOFError, ValueError, paramiko.SSHException) as error:
            client.close()
            raise Error(
                f"cannot log in to the storage host {self._address} from {os.uname().nodename}: {error}; "
                "`sftp` must work from there with no question asked"
            ) from None
        if channel := self._sftp.get_channel():
            channel.settimeout(_SECONDS)
        self._client = client


_disk = functools.cache(SftpDisk)


def _options(client: paramiko.SSHClient, address: str, user: str | None) -> dict[str, Any]:
    if not (parts := _ADDRESS.fullmatch(address)):
        raise ValueError("it is not of the form [USER@]HOST[:PORT]")
    config = paramiko.SSHConfig()
    with contextlib.suppress(FileNotFoundError), open(os.path.expanduser("~/.ssh/config")) as file:
        config.parse(file)
    found: Any = config.lookup(parts[2] or parts[3])
    host, port = found["hostname"], int(parts[4] or found.get("port", 22))
    for path in ["/etc/ssh/ssh_known_hosts", *shlex.split(found.get("userknownhostsfile", "~/.ssh/known_hosts"))]:
        _load_host_keys(client.get_host_keys(), os.path.expanduser(path))
    proxy = found.get("proxycommand")
    if not proxy and found.get("proxyjump", "none") != "none":
        *earlier, last = found["proxyjump"].split(",")
        jumps = ["-J", ",".join(earlier)] if earlier else []
        proxy = shlex.join(["ssh", "-oBatchMode=yes", *jumps, "-W", f"[{host}]:{port}", f"ssh://{last}"])
    return {
        "hostname": host,
        "port": port,
        "username": user or parts[1] or found.get("user"),
        "key_filename": [path for path in found.get("identityfile", ()) if os.path.exists(path)],
        "sock": _through(proxy) if proxy else None,
        "timeout": _SECONDS,
    }


def _through(proxy: str) -> socket.socket:
    """paramiko's own `ProxyCommand` does not see that its program has ended, and spins until a timeout."""
    ours, theirs = socket.socketpair()
    with theirs:
        fd = theirs.fileno()
        process = subprocess.Popen(shlex.split(proxy), stdin=fd, stdout=fd, stderr=subprocess.DEVNULL)
    threading.Thread(target=process.wait, name="pyqs-proxy", daemon=True).start()
    return ours


def _load_host_keys(known: paramiko.HostKeys, path: str) -> None:
    """paramiko's own loader gives up at a line that has a marker, such as `@cert-authority`."""
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        lines = [line.split() for line in file]
        revoked = {words[3] for words in lines if words[:1] == ["@revoked"] and len(words) > 3}
        for words in lines:
            if len(words) > 2 and words[0][0] not in "#@" and words[2] not in revoked:
                with contextlib.suppress(paramiko.hostkeys.InvalidHostKey, paramiko.SSHException):
                    if entry := paramiko.hostkeys.HostKeyEntry.from_line(" ".join(words)):
                        for name in entry.hostnames:
                            known.add(name, entry.key.get_name(), entry.key)
