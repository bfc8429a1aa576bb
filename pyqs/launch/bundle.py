"""The files that are sent to a host, as archives for `host.boot.unpack`."""

import functools
import importlib.util
import marshal
import os
import threading
import zlib
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from pyqs.errors import Error

# What is sent, and the parts of each that stay behind.
_SENT = {
    "pyqs": {"cli", "cluster.py", "definition", "execute", "gateways", "journal", "monitor", "server"},
    "Pyro5": {"compatibility", "utils"},
    "serpent": set(),
    "cloudpickle": set(),
    "threadpoolctl": set(),
}
# Bytecode that is used without a look at its source (PEP 552), whose time stamp will differ on the host.
_PYC_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
_building = threading.Lock()


def archive(files: dict[str, bytes]) -> bytes:
    return zlib.compress(marshal.dumps(files), 1)


def code() -> bytes:
    """The node's code, with its bytecode: compiling it on the host would take longer than all else."""
    with _building:
        return _build()


def load_files(paths: list[str]) -> tuple[list[str], dict[str, bytes]]:
    """Their names on the host, and their contents. Neighbours stay neighbours, as they may import each other."""
    folders = list(dict.fromkeys(map(os.path.dirname, paths)))
    names = [f"load/{folders.index(os.path.dirname(path))}/{os.path.basename(path)}" for path in paths]
    try:
        return names, {name: Path(path).read_bytes() for name, path in zip(names, paths, strict=True)}
    except OSError as error:
        raise Error(f"cannot read {error.filename} to load: {error.strerror}") from None


@functools.cache
def _build() -> bytes:
    files = {}
    for name, path in _sources():
        bytecode = marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))
        folder, _, base = f"code/{name}".rpartition("/")
        files[f"code/{name}"] = path.read_bytes()
        files[f"{folder}/__pycache__/{os.path.basename(importlib.util.cache_from_source(base))}"] = (
            _PYC_HEADER + bytecode
        )
    return archive(files)


def _sources() -> Iterator[tuple[str, Path]]:
    for top, left_out in _SENT.items():
        spec = importlib.util.find_spec(top)
        assert spec and spec.origin
        origin = Path(spec.origin)
        if origin.name != "__init__.py":
            yield origin.name, origin
            continue
        for path in origin.parent.rglob("*.py"):
            inside = path.relative_to(origin.parent)
            if inside.parts[0] not in left_out:
                yield f"{top}/{inside}", path
