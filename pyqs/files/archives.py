"""What `compress=True` makes, and how it is unpacked without trusting it."""

import gzip
import os
import shutil
import stat
import tarfile
import tempfile
import zlib
from pathlib import Path

from pyqs.errors import Error, UsageError
from pyqs.files import names, trees
from pyqs.files.disk import Disk, permissions

_LEVEL = 6  # gzip's own; Python's 9 takes several times as long for next to nothing


def pack(entries: list[trees.Entry], archive: Path) -> None:
    """What is inside is named after the archive."""
    with trees.explained(f"cannot compress {entries[0].source} into {Disk().describe(str(archive))}"):
        archive.touch(permissions(stat.S_IFREG | entries[0].mode & 0o666))
        if not archive.name.endswith(".tar.gz"):
            with open(entries[0].source, "rb") as source, gzip.open(archive, "wb", _LEVEL) as target:
                shutil.copyfileobj(source, target)
            return
        with tarfile.open(archive, "w:gz", compresslevel=_LEVEL, dereference=True) as tar:
            for entry in entries:
                inside = names.unpacked(archive.name) + entry.path.removeprefix(entries[0].path)
                tar.add(entry.source, inside, recursive=False)


def unpack(archive: Path) -> Path:
    """Replace an archive with what it holds, under the archive's name without its ending."""
    target = archive.with_name(names.unpacked(archive.name))
    if not archive.exists() and not target.exists():
        raise UsageError(f"there is no {archive}; pass the name that Transfer.enqueue returned")
    if target == archive or not archive.exists():  # a resumed run calls its hooks again
        return target
    if os.path.lexists(target):
        raise Error(f"cannot unpack {archive}: {target.name} is in the way")
    try:
        with tempfile.TemporaryDirectory(prefix=names.HIDDEN, dir=archive.parent) as workplace:
            draft = Path(workplace, "draft")
            if archive.name.endswith(".tar.gz"):
                _extract(archive, draft)
                draft = draft / target.name if os.listdir(draft) == [target.name] else draft
            else:
                draft.touch(permissions(archive.stat().st_mode))
                with gzip.open(archive) as source, draft.open("wb") as file:
                    shutil.copyfileobj(source, file)
            draft.rename(target)
        archive.unlink()
    except (OSError, EOFError, tarfile.TarError, zlib.error, Error) as error:
        raise Error(f"cannot unpack {archive}: {error}") from None
    return target


def _extract(archive: Path, folder: Path) -> None:
    """`tarfile` has no filter before Python 3.11.4, so only plain files and folders are made, here."""
    folder.mkdir()
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            trees.check_inside(member.name)
            path = folder / member.name
            if member.isdir():
                path.mkdir(permissions(stat.S_IFDIR | member.mode), parents=True, exist_ok=True)
            elif member.isfile() and (source := tar.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(permissions(member.mode & 0o777))
                with path.open("wb") as file:
                    shutil.copyfileobj(source, file)
            else:
                raise Error(f"refused {member.name!r}: it is neither a file nor a folder")
        while stream.read(trees.PIECE_BYTES):  # gzip compares its checksum only at the very end
            pass
