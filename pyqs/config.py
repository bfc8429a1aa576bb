"""Where pyqs keeps its files."""

import os
from pathlib import Path
from typing import Literal

DEFAULT_PORT = 13500


def directory(kind: Literal["config", "state", "cache"], *parts: str) -> Path:
    """One of the user's pyqs directories, or a folder in it, made owner-only on first use."""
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
