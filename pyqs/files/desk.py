"""The server's side of file transfers."""

from pathlib import Path
from typing import Any

from pyqs.wire.endpoint import Methods
from pyqs.wire.loop import Loop


class FileDesk:
    def __init__(self, loop: Loop, methods: Methods, welcome: dict[str, Any], directory: Path | None) -> None:
        self.directory = directory

    def close(self) -> None:
        pass
