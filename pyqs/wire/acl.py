"""Which addresses may connect over TCP."""

import ipaddress
import re
import socket
from pathlib import Path

from pyqs.errors import UsageError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class AccessList:
    """Pairs of `allow` or `deny` and a pattern.

    An `allow` match wins, then a `deny` match. An address that matches neither is admitted only
    if the list allows nobody by name: whoever writes `allow lab1` means nobody else.
    """

    def __init__(self, text: str, source: str = "the access list") -> None:
        self._rules: dict[str, list[Network]] = {"allow": [], "deny": []}
        for number, line in enumerate(text.splitlines(), 1):
            words = line.partition("#")[0].lower().split()
            if len(words) % 2 or not set(words[::2]) <= self._rules.keys():
                raise UsageError(f"{source}, line {number}: write `allow PATTERN` or `deny PATTERN`")
            for verdict, pattern in zip(words[::2], words[1::2], strict=True):
                try:
                    self._rules[verdict] += _networks(pattern)
                except (OSError, ValueError):
                    raise UsageError(
                        f"{source}, line {number}: {pattern!r} is not `all`, an address, "
                        "a network such as 10.1.0.0/16 or 10.1.*, or a known host"
                    ) from None

    @classmethod
    def read(cls, path: str) -> "AccessList":
        try:
            return cls(Path(path).read_text(encoding="utf-8-sig"), path)
        except OSError as error:
            raise UsageError(f"cannot read the access list {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UsageError(f"the access list {path} is not UTF-8 text; save it as UTF-8") from None

    def admits(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if any(address in network for network in self._rules["allow"]):
            return True
        return not self._rules["allow"] and not any(address in network for network in self._rules["deny"])


def _networks(pattern: str) -> list[Network]:
    if pattern in ("all", "*"):
        return [ipaddress.ip_network("0.0.0.0/0"), ipaddress.ip_network("::/0")]
    if wildcard := re.fullmatch(r"((?:\d+\.){1,3})\*(?:\.\*)*", pattern):
        octets = wildcard[1].count(".")
        pattern = f"{wildcard[1]}{'.'.join('0' * (4 - octets))}/{8 * octets}"
    if re.fullmatch(r"[\d./]+|.*[:*].*", pattern):
        return [ipaddress.ip_network(pattern, strict=False)]
    return [ipaddress.ip_network(str(found[4][0])) for found in socket.getaddrinfo(pattern, None)]
