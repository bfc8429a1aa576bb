"""Bytes to beanstalk requests, and statistics to bytes. No I/O."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

Request = tuple[str, tuple[Any, ...]]
"""A command's name and its arguments. What cannot be parsed becomes `refuse`, with the reply to give."""

LONGEST_LINE = 224
TUBE_NAME = re.compile(rb"(?!-)[A-Za-z0-9+/;.$_()-]{1,200}")

BAD_FORMAT: Request = ("refuse", (b"BAD_FORMAT\r\n",))
UNKNOWN_COMMAND: Request = ("refuse", (b"UNKNOWN_COMMAND\r\n",))

# Each argument is a tube's name, or a number below the limit given.
_TUBE, _INT31, _UINT32, _UINT64 = None, 1 << 31, 1 << 32, 1 << 64
ARGUMENTS: dict[str, tuple[int | None, ...]] = {
    "put": (_UINT32, _UINT32, _UINT32, _UINT32),
    "use": (_TUBE,),
    "watch": (_TUBE,),
    "ignore": (_TUBE,),
    "reserve": (),
    "reserve-with-timeout": (_INT31,),
    "reserve-job": (_UINT64,),
    "delete": (_UINT64,),
    "release": (_UINT64, _UINT32, _UINT32),
    "bury": (_UINT64, _UINT32),
    "touch": (_UINT64,),
    "peek": (_UINT64,),
    "peek-ready": (),
    "peek-delayed": (),
    "peek-buried": (),
    "kick": (_UINT32,),
    "kick-job": (_UINT64,),
    "pause-tube": (_TUBE, _UINT32),
    "stats": (),
    "stats-job": (_UINT64,),
    "stats-tube": (_TUBE,),
    "list-tubes": (),
    "list-tubes-watched": (),
    "list-tube-used": (),
    "quit": (),
}


def _grammar(name: str, limits: tuple[int | None, ...]) -> re.Pattern[bytes]:
    tube = (b" +(%b)" if name == "pause-tube" else b" (%b)") % TUBE_NAME.pattern
    return re.compile(name.encode() + b"".join(rb" +([0-9]+)" if limit else tube for limit in limits))


_COMMANDS = {name.encode(): (name, _grammar(name, limits), limits) for name, limits in ARGUMENTS.items()}
# beanstalkd knows a command by its beginning, so these are misspelt rather than unknown.
_BEGINNINGS = tuple(name.encode() + b" " * bool(limits) for name, limits in ARGUMENTS.items())


@functools.lru_cache(maxsize=1024)  # lines repeat, and jobs then share the numbers in them
def parse_line(line: bytes) -> Request:
    if command := _COMMANDS.get(line.partition(b" ")[0]):
        name, grammar, limits = command
        if match := grammar.fullmatch(line):
            values = []
            for word, limit in zip(match.groups(), limits):  # noqa: B905
                if limit and (word := int(word)) >= limit:
                    return BAD_FORMAT
                values.append(word)
            return name, tuple(values)
    return BAD_FORMAT if line.startswith(_BEGINNINGS) or b"\0" in line else UNKNOWN_COMMAND


class Parser:
    """Takes whole requests off the front of `unread`, and discards what is too long as it arrives."""

    def __init__(self, max_job_size: int) -> None:
        self.unread = bytearray()
        self._max_job_size = max_job_size
        self._put: tuple[int, ...] | None = None  # the arguments of a put whose body is still to come
        self._to_discard = 0
        self._in_long_line = False

    def next(self) -> Request | None:
        if self._put:
            return self._body(*self._put)
        unread = self.unread
        end = unread.find(b"\r\n")
        if end < 0:
            if len(unread) >= LONGEST_LINE:
                self._in_long_line = True
                del unread[:-1]  # the last byte may be half of the line's end
            return None
        if self._in_long_line or end > LONGEST_LINE - 2:
            self._in_long_line = False
            request = BAD_FORMAT
        else:
            request = parse_line(bytes(unread[:end]))
        del unread[: end + 2]
        if request[0] != "put":
            return request
        self._put = request[1]
        self._to_discard = self._put[3] + 2
        return self._body(*self._put)

    def _body(self, priority: int, delay: int, ttr: int, size: int) -> Request | None:
        unread = self.unread
        if size > self._max_job_size:
            arrived = min(len(unread), self._to_discard)
            del unread[:arrived]
            self._to_discard -= arrived
            if self._to_discard:
                return None
            self._put = None
            return "put-too-big", ()
        if len(unread) < size + 2:
            return None
        body = bytes(unread[:size]) if unread.startswith(b"\r\n", size) else None
        del unread[: size + 2]
        self._put = None
        return "put", (priority, delay, ttr, body)


# Pheanstalk does not strip quotes and Beaneater reads real YAML, so only what YAML would misread is quoted.
_NOT_PLAIN = re.compile(
    r"[+-]?([0-9.][0-9._e+-]*|0[xob][0-9a-f_]+|\.inf|\.nan)|true|false|yes|no|on|off|null||.*[^\w+/;.$()-].*",
    re.IGNORECASE,
)


def text(value: str) -> str:
    """A string as a value in `mapping`."""
    return quoted(value) if _NOT_PLAIN.fullmatch(value) else value


def quoted(value: str) -> str:
    return '"' + re.sub(r'[^ -~]|["\\]', "?", value) + '"'


def mapping(values: Mapping[str, object]) -> bytes:
    return _document("".join(f"{key}: {value}\n" for key, value in values.items()).encode())


def listing(names: Iterable[bytes]) -> bytes:
    return _document(b"".join(b"- %b\n" % name for name in names))


def _document(lines: bytes) -> bytes:
    return b"OK %d\r\n---\n%b\r\n" % (len(lines) + 4, lines)
