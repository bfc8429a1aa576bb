"""Where a server listens."""

import os
import re
from typing import NamedTuple

from pyqs.errors import UsageError

OBJECT_NAME = "pyqs"
LOOPBACK = "127.0.0.1"

_URI = re.compile(
    rf"(?:PYRO:{OBJECT_NAME}@)?"
    r"(?:\./u:(?P<path>.+)|(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]*)):(?P<port>[0-9]{1,5}))",
    re.IGNORECASE,
)


class Address(NamedTuple):
    """A TCP host and port, or the path of a unix socket."""

    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, uri: str) -> "Address":
        match = _URI.fullmatch(uri.strip())
        if match and match["path"]:
            return cls(path=os.path.abspath(match["path"]))
        if match and 0 < int(match["port"]) < 65536:
            return cls(match["ipv6"] or match["host"] or LOOPBACK, int(match["port"]))
        raise UsageError(
            f"{uri!r} is not a server's URI; write PYRO:pyqs@HOST:PORT, HOST:PORT, :PORT or PYRO:pyqs@./u:PATH"
        )

    @property
    def uri(self) -> str:
        return f"PYRO:{OBJECT_NAME}@{'./u:' if self.path else ''}{self}"

    def __str__(self) -> str:
        if self.path:
            return self.path
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
