"""Bytes to Gearman requests, and replies to bytes. No I/O."""

import struct
from enum import IntEnum
from typing import NamedTuple

LONGEST_LINE = 8192
LONGEST_HANDLE = 63
LONGEST_UNIQUE = 64
_ROOM_FOR_NAMES = 4096  # a packet may be this much longer than the largest job
_HEADER = struct.Struct(">4sII")
_LAST_TYPE = 42


class Type(IntEnum):
    CAN_DO = 1
    CANT_DO = 2
    RESET_ABILITIES = 3
    PRE_SLEEP = 4
    NOOP = 6
    SUBMIT_JOB = 7
    JOB_CREATED = 8
    GRAB_JOB = 9
    NO_JOB = 10
    JOB_ASSIGN = 11
    WORK_STATUS = 12
    WORK_COMPLETE = 13
    WORK_FAIL = 14
    GET_STATUS = 15
    ECHO_REQ = 16
    ECHO_RES = 17
    SUBMIT_JOB_BG = 18
    ERROR = 19
    STATUS_RES = 20
    SUBMIT_JOB_HIGH = 21
    SET_CLIENT_ID = 22
    CAN_DO_TIMEOUT = 23
    WORK_EXCEPTION = 25
    OPTION_REQ = 26
    OPTION_RES = 27
    WORK_DATA = 28
    WORK_WARNING = 29
    GRAB_JOB_UNIQ = 30
    JOB_ASSIGN_UNIQ = 31
    SUBMIT_JOB_HIGH_BG = 32
    SUBMIT_JOB_LOW = 33
    SUBMIT_JOB_LOW_BG = 34
    SUBMIT_JOB_EPOCH = 36
    SUBMIT_REDUCE_JOB = 37
    SUBMIT_REDUCE_JOB_BACKGROUND = 38
    GRAB_JOB_ALL = 39
    JOB_ASSIGN_ALL = 40
    GET_STATUS_UNIQUE = 41
    STATUS_RES_UNIQUE = 42


class Packet(NamedTuple):
    type: int
    payload: bytes


class Oversized(NamedTuple):
    """A packet that was discarded, all but enough to show a handle."""

    type: int
    beginning: bytes


class Line(NamedTuple):
    words: list[bytes]


class Fault(NamedTuple):
    """What cannot be carried out. With no reply, the stream makes no sense and must be closed."""

    reply: bytes | None


Request = Packet | Oversized | Line | Fault


def packet(type: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(b"\0RES", type, len(payload)) + payload


def error(code: bytes, text: bytes) -> bytes:
    return packet(Type.ERROR, code + b"\0" + text)


def split(payload: bytes, count: int) -> list[bytes] | None:
    """A payload's arguments. Perl leaves out an empty last one, separator and all."""
    arguments = payload.split(b"\0", count - 1)
    if len(arguments) == count - 1:
        arguments.append(b"")
    return arguments if len(arguments) == count else None


def number(word: bytes) -> int:
    """Zero unless it is one. gearmand refuses no packet over its numbers."""
    try:
        return int(word[:20].partition(b".")[0])
    except ValueError:
        return 0


class Parser:
    """Takes whole requests off the front of `unread`, and discards what is too long as it arrives."""

    def __init__(self, max_job_size: int) -> None:
        self.unread = bytearray()
        self._longest_payload = max_job_size + _ROOM_FOR_NAMES
        self._oversized: Oversized | None = None
        self._to_discard = 0
        self._in_long_line = False

    def next(self) -> Request | None:
        unread = self.unread
        if self._oversized:
            return self._discard()
        if self._in_long_line or not unread or unread[0]:
            return self._line()
        if len(unread) < _HEADER.size:
            return None
        magic, type, size = _HEADER.unpack_from(unread)
        if magic not in (b"\0REQ", b"\0RES") or not 0 < type <= _LAST_TYPE:
            unread.clear()
            return Fault(None)
        end = _HEADER.size + size
        if size > self._longest_payload:
            if len(unread) <= _HEADER.size + LONGEST_HANDLE:
                return None
            self._oversized = Oversized(type, bytes(unread[_HEADER.size : _HEADER.size + LONGEST_HANDLE + 1]))
            self._to_discard = end
            return self._discard()
        if len(unread) < end:
            return None
        payload = bytes(unread[_HEADER.size : end])
        del unread[:end]
        if magic == b"\0RES":
            return Fault(error(b"INVALID_MAGIC", b"Request magic expected"))
        return Packet(type, payload)

    def _discard(self) -> Oversized | None:
        arrived = min(len(self.unread), self._to_discard)
        del self.unread[:arrived]
        self._to_discard -= arrived
        if self._to_discard:
            return None
        oversized, self._oversized = self._oversized, None
        return oversized

    def _line(self) -> Line | Fault | None:
        unread = self.unread
        end = unread.find(b"\n")
        if end < 0:
            if len(unread) >= LONGEST_LINE:
                self._in_long_line = True
                unread.clear()
            return None
        line = bytes(unread[:end])
        del unread[: end + 1]
        if self._in_long_line or end >= LONGEST_LINE:
            self._in_long_line = False
            return Fault(b"ERR LINE_TOO_LONG A+command+has+at+most+%d+bytes\r\n" % LONGEST_LINE)
        return Line([word for word in line.removesuffix(b"\r").split(b" ") if word])
