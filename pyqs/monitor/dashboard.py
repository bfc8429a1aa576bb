"""The dashboard's web server: read-only, on loopback, and behind a token."""

import contextlib
import json
import os
import secrets
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlencode

from pyqs.errors import Error, UsageError
from pyqs.wire import sockets
from pyqs.wire.address import LOOPBACK, Address
from pyqs.wire.loop import READ, Loop

_TOKEN_VARIABLE = "PYQS_DASHBOARD_TOKEN"
_SHORTEST_TOKEN = 16
_MOST_CONNECTIONS = 64
_PAUSE_SECONDS = 0.1


class Dashboard:
    """The hub's loop accepts, so that an unvisited page costs nothing. Each request then has a thread."""

    def __init__(self, loop: Loop, port: int, snapshot: Callable[[], dict[str, Any]]) -> None:
        self.snapshot, self._loop = snapshot, loop
        self.token = os.environ.get(_TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(18)
        if len(self.token) < _SHORTEST_TOKEN:
            raise UsageError(f"{_TOKEN_VARIABLE} must have at least {_SHORTEST_TOKEN} characters; or unset it")
        if not isinstance(port, int):
            raise UsageError(f"dashboard must be True or a port, not {port!r}")
        self._sock, address = sockets.listen(Address(LOOPBACK, port))
        self._sock.setblocking(False)
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self.url = f"http://{address}/?{urlencode({'token': self.token})}"
        loop.post(self._listen)

    def close(self) -> None:
        """On the loop's thread."""
        self._loop.watch(self._sock.fileno(), 0)
        self._sock.close()

    def _listen(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.watch(self._sock.fileno(), READ, self._accept)

    def _accept(self, _events: int) -> None:
        try:
            sock, peer = self._sock.accept()
        except OSError:  # out of descriptors, most likely, and trying at once would spin
            self._loop.watch(self._sock.fileno(), 0)
            self._loop.call_later(_PAUSE_SECONDS, self._listen)
            return
        if self._room.acquire(blocking=False):
            threading.Thread(target=self._serve, args=(sock, peer), name="pyqs-dashboard", daemon=True).start()
        else:
            sock.close()

    def _serve(self, sock: socket.socket, peer: Any) -> None:
        try:
            with sock, contextlib.suppress(OSError, Error):  # the browser or the server has left
                _Request(sock, peer, self)  # type: ignore[arg-type]
        finally:
            self._room.release()


class _Request(BaseHTTPRequestHandler):
    server: Dashboard  # type: ignore[assignment]
    timeout = 5

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        given = parse_qs(query).get("token", [self.headers.get("Authorization", "").removeprefix("Bearer ")])[0]
        if not secrets.compare_digest(given.encode(), self.server.token.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open the whole link, which `pyqs-manage status` shows")
        elif path == "/":
            nonce = secrets.token_urlsafe()
            allowed = f"script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:;"
            self._send("text/html; charset=utf-8", _page(nonce).encode(), allowed)
        elif path == "/status":
            self._send("application/json", json.dumps(self.server.snapshot()).encode())
        elif path == "/metrics":
            from pyqs.monitor import metrics

            self._send(metrics.CONTENT_TYPE, metrics.render(self.server.snapshot()))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        pass  # the lines would hold the token

    def _send(self, kind: str, body: bytes, allowed: str = "") -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"default-src 'none'; frame-ancestors 'none'; {allowed}",
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _page(nonce: str) -> str:
    folder = files("pyqs.monitor") / "page"
    html, style, script = ((folder / name).read_text("utf-8") for name in ("index.html", "style.css", "script.js"))
    return html.format(nonce=nonce, style=style, script=script)
