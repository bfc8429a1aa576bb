"""Opening sockets. Whoever can connect can run code: unix sockets are owner-only, and TCP is mutual TLS."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator

from pyqs.errors import Refused, Unreachable, UsageError
from pyqs.wire.address import Address

_BACKLOG = 4096
_LONGEST_SOCKET_PATH = 103


def listen(address: Address) -> tuple[socket.socket, Address]:
    """A listening socket, and its address with the port filled in."""
    try:
        if address.path:
            return _listen_unix(address.path), address
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        sock = socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    except OverflowError:
        raise UsageError(f"{address.port} is not a port; choose one from 0 to 65535") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = "choose another path" if address.path else "choose another port (0 picks a free one)"
            raise UsageError(f"{address} is already in use; stop what listens there, or {remedy}") from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UsageError(f"cannot listen on {address}: {reason}") from None
    return sock, address._replace(port=sock.getsockname()[1])


def connect(address: Address, key: str | None, timeout: float) -> socket.socket:
    """A blocking socket to a pyqs server. TLS 1.3 tells a refused client only at its first read."""
    try:
        if address.path:
            return _connect_unix(address.path, timeout)
        from pyqs.wire.keys import tls_context

        context = tls_context(key, server=False)
        sock = socket.create_connection((address.host, address.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(sock)
    except OSError as error:
        raise explain(error, address) from None


def explain(error: OSError, address: Address) -> Refused | Unreachable:
    """Turn a socket's error into one that says whether to try again, and what to do if not."""
    tls_reason = getattr(error, "reason", None) or ""
    if "CERTIFICATE" in tls_reason or tls_reason.endswith(("UNKNOWN_CA", "DECRYPT_ERROR")):
        return Refused(
            f"the server at {address} has another key; "
            "save what `pyqs-manage key` prints there to a file, and give that as the key here (--key)"
        )
    if tls_reason.endswith("ACCESS_DENIED"):
        return Refused(f"the access list of the server at {address} does not allow this host; see its --acl")
    if tls_reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return Refused(f"what listens at {address} is not a pyqs server; check the URI")
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
        return Refused(f"there is no host named {address.host}; check the URI")
    if isinstance(error, PermissionError) and address.path:
        return Refused(f"the socket {address} belongs to another user")
    if isinstance(error, TimeoutError):
        return Unreachable(f"cannot reach a server at {address}: it timed out; check the URI")
    return Unreachable(f"cannot reach a server at {address}: {error.strerror or error}")


def _connect_unix(path: str, timeout: float) -> socket.socket:
    with contextlib.ExitStack() as on_failure, _short(path) as name:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(timeout)
        sock.connect(name)
        on_failure.pop_all()
        return sock


def _listen_unix(path: str) -> socket.socket:
    if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
        try:
            _connect_unix(path, 1).close()
        except ConnectionRefusedError:
            os.unlink(path)  # left by a server that was killed
    with contextlib.ExitStack() as on_failure, _short(path) as name:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(name)
        os.chmod(path, 0o600)  # nobody can connect before `listen`
        sock.listen(_BACKLOG)
        on_failure.pop_all()
        return sock


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """A name for `path` that fits in a socket address."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH or not os.path.isdir("/proc/self/fd"):
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
