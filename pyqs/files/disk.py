"""The few things that are done to a place where files arrive. `sftp.SftpDisk` does them on another host."""

import contextlib
import os
import shutil
import stat
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every node imports this module as it starts
    from pyqs.files.trees import Part


class Disk:
    """Failures are `OSError`s."""

    def describe(self, path: str) -> str:
        return f"{path} on {os.uname().nodename}"

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def list(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def make_folder(self, path: str) -> None:
        """Fails if there is one, so that only one of several who try can succeed."""
        os.mkdir(path)

    def write(self, folder: str, part: "Part") -> None:
        """Parts may come in any order, and more than once."""
        path, mode, offset, data = part
        path = os.path.join(folder, path)
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
            os.chmod(path, os.stat(path).st_mode & (permissions(mode) | stat.S_ISGID))
            return
        if not os.path.isdir(os.path.dirname(path)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, permissions(mode)), "wb") as file:
            file.seek(offset)
            file.write(data)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new)

    def remove_empty(self, folder: str) -> None:
        os.rmdir(folder)

    def remove(self, path: str) -> None:
        """A file or a whole folder. Links are not followed."""
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        os.chmod(path, 0o700)
        for parent, folders, _ in os.walk(path):  # nothing can be taken out of a read-only folder
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path)

    def remove_if_possible(self, path: str) -> None:
        with contextlib.suppress(OSError):
            self.remove(path)

    def make_folders(self, path: str) -> None:
        if self.exists(path):
            return
        if parent := os.path.dirname(path):
            self.make_folders(parent)
        self.try_to_make(path)

    def try_to_make(self, folder: str) -> bool:
        """False if it is there already."""
        try:
            self.make_folder(folder)
        except OSError:
            if self.exists(folder):
                return False
            self.make_folder(folder)  # it has gone since, or this says what is wrong
        return True


def permissions(mode: int) -> int:
    """What is private or executable stays so, and its new owner can always write it."""
    return mode & 0o777 | (0o700 if stat.S_ISDIR(mode) else 0o600)
