"""Which server a command means."""

import argparse
import os
from collections.abc import Callable

from pyqs.errors import Unreachable, UsageError
from pyqs.monitor import registry, text
from pyqs.wire.address import Address
from pyqs.wire.channel import SILENCE, Channel

Command = Callable[[argparse.Namespace], int | None]
AddCommand = Callable[[str, Command, str], argparse.ArgumentParser]

URI_HELP = "the server (the one that you have running on this host)"

_QUEUE_PREFIXES = ("group:", "beanstalk:", "gearman:")


def add_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", metavar="FILE", help="the server's key (this user's own)")


def split_uri(words: list[str]) -> tuple[str | None, list[str]]:
    """The URI that the words begin with, if any, and the rest."""
    if words and ":" in words[0] and not words[0].startswith(_QUEUE_PREFIXES):
        return words[0], words[1:]
    return None, words


def running_servers() -> list[registry.Record]:
    """A server that `pyqs-execute` started here has two records, and its own is the one that counts."""
    running = [record for record in registry.records() if record.running and record.uri and record.kind != "node"]
    servers = [record for record in running if record.kind != "execute"]
    runs = {record.uri: record for record in running if record.place not in {server.place for server in servers}}
    return [*servers, *runs.values()]


def means_a_server(source: str | None) -> bool:
    """Whether URI_OR_JOURNAL, which may have been left out, stands for a running server."""
    if source and source.startswith(_QUEUE_PREFIXES) and not os.path.exists(source):
        raise UsageError(f"{source} is a queue, not a server or a journal; `pyqs-manage jobs` and `retry` take queues")
    return bool(running_servers()) if source is None else ":" in source and not os.path.exists(source)


def connect(uri: str | None, key: str | None, timeout: float = SILENCE) -> Channel:
    servers = running_servers() if not (uri and key) else []
    if uri is None:
        if not servers:
            raise Unreachable("you have no server running on this host; give the URI of one elsewhere")
        if len(servers) > 1:
            listing = "\n".join(text.processes(servers))
            raise UsageError(f"you have {len(servers)} servers running; give the URI of one:\n{listing}")
        uri = servers[0].uri
    address = Address.parse(uri)
    recorded_key = next((server.key for server in servers if Address.parse(server.uri) == address), None)
    return Channel(address, os.path.abspath(key) if key else recorded_key, timeout)


def whole_number(word: str, what: str) -> int:
    if not (word.isascii() and word.isdecimal() and len(word) < 30):
        raise UsageError(f"{word!r} is not {what}")
    return int(word)
