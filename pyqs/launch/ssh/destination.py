"""`[user@]host[:port]`."""

import re
from typing import NamedTuple

from pyqs.errors import UsageError

_FORM = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s-]\S*)@)?"
    r"(?:(?:\[(?P<bracketed>[\w:.%]+)\]|(?P<name>\w[\w.+%/=-]*))(?::(?P<port>[0-9]{1,5}))?"
    r"|(?P<ipv6>[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*))"
)


class Destination(NamedTuple):
    """What is None is left to the SSH configuration."""

    user: str | None
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Destination":
        match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or not 0 < int(match["port"] or 22) < 65536:
            raise UsageError(f"{text!r} is not an SSH host; write [user@]host[:port], or an alias")
        port = int(match["port"]) if match["port"] else None
        return cls(match["user"], match["name"] or match["bracketed"] or match["ipv6"], port)
