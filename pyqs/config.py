"""Defaults that several parts share, and where pyqs keeps its files."""

import os
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pathlib import Path

DEFAULT_PORT = 13500
GRACE = 30.0  # seconds for which a silent node keeps its tasks
PATIENCE = 300  # seconds for which a node or a client tries to reach its server


def directory(kind: Literal["config", "state", "cache"], *parts: str) -> "Path":
    """One of the user's pyqs directories, or a folder in it, made owner-only on first use."""
    from pathlib import Path

    if home := os.environ.get("PYQS_HOME"):
        path = Path(home).expanduser().absolute() / kind
    else:
        import platformdirs

        path = getattr(platformdirs.PlatformDirs("pyqs"), f"user_{kind}_path")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for part in parts:
        path /= part
        path.mkdir(mode=0o700, exist_ok=True)
    return path
