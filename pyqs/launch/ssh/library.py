"""asyncssh, for machines with no `ssh` program and for more hosts than one wants processes."""

import asyncio
import contextlib
import threading
from typing import Any

import asyncssh

from pyqs.launch.pipe import Pipe
from pyqs.launch.ssh.destination import Destination

_PIECE = 256 * 1024
_SSH_FAILED = 255

_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, name="pyqs-asyncssh", daemon=True).start()


def open_pipe(destination: Destination, config: str | None, command: str) -> Pipe:
    return _LibraryPipe(destination, config, command)


class _LibraryPipe(Pipe):
    def __init__(self, destination: Destination, config: str | None, command: str) -> None:
        super().__init__()
        self._far_end.setblocking(False)
        self._aborted = asyncio.Event()
        self._life = asyncio.run_coroutine_threadsafe(self._live(destination, config, command), _loop)

    def _abort(self) -> None:
        _loop.call_soon_threadsafe(self._aborted.set)

    async def _live(self, destination: Destination, config: str | None, command: str) -> None:
        work = asyncio.create_task(self._run(destination, config, command))
        aborted = asyncio.create_task(self._aborted.wait())
        aborted.add_done_callback(lambda _: work.cancel())
        status = _SSH_FAILED
        try:
            status = await work
        except asyncio.CancelledError:
            pass
        except (OSError, ValueError, asyncssh.Error) as error:
            self.on_stderr(f"{error}\n".encode())
        finally:
            self._aborted.set()
            self._far_end.close()
            self._end(status)

    async def _run(self, destination: Destination, config: str | None, command: str) -> int:
        given = {"port": destination.port, "username": destination.user, "config": config and [config]}
        options: dict[str, Any] = {name: value for name, value in given.items() if value}
        async with asyncssh.connect(
            destination.host, client_factory=_Client, keepalive_interval=10, **options
        ) as connection:
            process = await connection.create_process(command, encoding=None, request_pty=False, x11_forwarding=False)
            sending = asyncio.create_task(self._send(process.stdin))
            complaints = asyncio.create_task(self._read_stderr(process.stderr))
            try:
                while data := await process.stdout.read(_PIECE):
                    await _loop.sock_sendall(self._far_end, data)
                await complaints
                await process.wait_closed()
            finally:
                sending.cancel()
                complaints.cancel()
                await asyncio.gather(sending, complaints, return_exceptions=True)
            return _SSH_FAILED if process.returncode is None else process.returncode

    async def _send(self, stdin: "asyncssh.SSHWriter[bytes]") -> None:
        with contextlib.suppress(OSError, asyncssh.Error):  # the reading side reports a broken link
            while data := await _loop.sock_recv(self._far_end, _PIECE):
                stdin.write(data)
                await stdin.drain()
            stdin.write_eof()

    async def _read_stderr(self, stderr: "asyncssh.SSHReader[bytes]") -> None:
        while data := await stderr.read(_PIECE):
            self.on_stderr(data)


class _Client(asyncssh.SSHClient):
    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        # asyncssh takes `UserKnownHostsFile none` as leave to trust any key.
        if conn._known_hosts is None:
            raise asyncssh.HostKeyNotVerifiable("Host key cannot be checked: UserKnownHostsFile is none")
