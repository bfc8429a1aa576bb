"""What a server on another host is sent: its definition, the modules beside it, its key and its access list."""

import ast
import base64
import hashlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyqs import config
from pyqs.execute.file import read_bytes
from pyqs.execute.options import SENT_OPTIONS, ServerSpec


def pack(spec: ServerSpec) -> dict[str, Any]:
    """Values that JSON can hold."""
    options = dict(spec.options)
    if "host" in options and "key" not in options:  # so that the user's nodes can dial it directly
        from pyqs.wire.keys import default_key

        options["key"] = default_key()
    files = [Path(os.path.abspath(file)) for file in spec.files]
    root = Path(os.path.commonpath([file.parent for file in files] or [Path(os.sep)]))
    return {
        "origin": hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{root}")).hexdigest()[:16],
        "files": [str(file.relative_to(root)) for file in files],
        "sources": {str(path.relative_to(root)): _encode(path) for path in _with_their_imports(files)},
        "inputs": {name: _encode(Path(options.pop(name))) for name in SENT_OPTIONS if name in options},
        "options": options,
        "args": spec.args,
    }


def unpack(shipment: dict[str, Any], private: Path) -> ServerSpec:
    """On the host. The definition lands in the same place every time, since journals are found by its path."""
    root = config.directory("state", "definitions", shipment["origin"])
    for name, text in shipment["sources"].items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(base64.b64decode(text))
    options = shipment["options"]
    for name, text in shipment["inputs"].items():
        (private / name).touch(0o600)
        (private / name).write_bytes(base64.b64decode(text))
        options[name] = str(private / name)
    return ServerSpec([str(root / name) for name in shipment["files"]], options, shipment["args"])


def _with_their_imports(files: list[Path]) -> list[Path]:
    """A definition imports from the folders of its files. A package there is taken whole."""
    folders = {file.parent for file in files}
    found, seen = list(files), set[str]()
    for path in found:
        for name in set(_imported_names(path)) - seen:
            seen.add(name)
            for folder in folders:
                beside = [folder / f"{name}.py", *(folder / name).rglob("*.py")]
                found += [module for module in beside if module.is_file()]
    return found


def _imported_names(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(read_bytes(path))
    except SyntaxError:
        return  # the server reports it, if the file is used
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module.partition(".")[0]


def _encode(path: Path) -> str:
    return base64.b64encode(read_bytes(path)).decode()
