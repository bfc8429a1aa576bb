"""Files that travel between nodes and the server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyqs.files.lists import FileList
    from pyqs.files.temporary import Temporary
    from pyqs.files.transfer import Transfer

__all__ = ["FileList", "Temporary", "Transfer"]

# Imported on first use, since every server imports `desk` when it starts.
_HOMES = {"FileList": "lists", "Temporary": "temporary", "Transfer": "transfer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pyqs.files' has no attribute {name!r}")
        return getattr(import_module(f"pyqs.files.{_HOMES[name]}"), name)
