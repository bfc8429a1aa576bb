"""The first code to run on a host. It arrives through standard input, so it can import nothing of pyqs.

A new keeper's files are unpacked and the keeper is started. Either way, this process then hands the
connection's two descriptors to the keeper, and stays only because sshd ends a session with its process.
"""

import marshal
import os
import socket
import sys
import tempfile
import zlib

DOOR = "door"


def unpack(folder: str, archive: bytes) -> None:
    for name, data in marshal.loads(zlib.decompress(archive)).items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)


def remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def start_keeper(archives: list[bytes], order: dict[str, object]) -> str:
    folder = os.path.abspath(tempfile.mkdtemp(prefix="pyqs-host-"))
    try:
        users_mask = os.umask(0o077)
        for archive in archives:
            unpack(folder, archive)
        os.umask(users_mask)
        sys.path.insert(0, os.path.join(folder, "code"))
        from pyqs.launch.host import keeper

        keeper.start(folder, order)
    except BaseException:
        remove(folder)
        raise
    return folder


def main() -> None:
    mark, folder, archives, order = marshal.load(sys.stdin.buffer)
    try:
        folder = folder or start_keeper(archives, order)
    except OSError as error:
        sys.exit(f"cannot unpack the node's code: {error}; set TMPDIR in `env` to use another folder")
    with socket.socket(socket.AF_UNIX) as door:
        try:
            os.chdir(folder)  # its whole path may be too long for a socket
            door.connect(DOOR)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):  # the keeper was killed, perhaps with its whole host
                remove(folder)
            os.write(1, f"\n{mark}gone\n".encode())
            return
        os.write(1, os.fsencode(f"\n{mark}{folder}\n"))
        socket.send_fds(door, [b"!"], [0, 1])
        door.recv(1)
    os._exit(0)


if __name__ == "__main__":
    main()
