"""What files are called in the file directory, and which task holds which name. No I/O."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from pyqs.errors import UsageError

HIDDEN = ".pyqs-"
"""How the names of unfinished files begin."""

_LONGEST_NAME = 230  # bytes; most file systems allow 255, and a number and `.tar.gz` may follow
_PARTS = re.compile(r"(.+?)((?:\.[A-Za-z]\w*)??)((?:\.tar|\.gz)*)", re.DOTALL)

Event = tuple[str, str, str, str]
"""(sender, "hold" or "release", the name wanted, the name given)."""


def check_name(name: object) -> str:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise UsageError(f"{name!r} is not a plain file name; give one with no folder in it")
    if name.startswith(HIDDEN):
        raise UsageError(f"names that begin with {HIDDEN} are kept for unfinished files; rename {name!r}")
    if len(os.fsencode(name)) > _LONGEST_NAME + len(".tar.gz"):
        raise UsageError(f"the name {name[:20]!r}... is too long; keep it to {_LONGEST_NAME} bytes")
    return name


def packed(name: str, is_folder: bool) -> str:
    """A file called `x.tar` is archived like a folder, since `x.tar.gz` would be unpacked as one."""
    return name + (".tar.gz" if is_folder or name.endswith(".tar") else ".gz")


def unpacked(name: str) -> str:
    stem = re.sub(r"(\.tar)?\.gz\Z", "", name)
    return name if stem in ("", ".", "..") else stem


def family(name: str) -> str:
    """Equal for names that would clash once unpacked, or on a disk that ignores letter case."""
    return "".join(_split(name)[:2]).casefold()


def numbered(name: str, number: int) -> str:
    stem, extension, packing = _split(name)
    return f"{stem}-{number}{extension}{packing}" if number > 1 else name


def _split(name: str) -> tuple[str, ...]:
    return _PARTS.fullmatch(name).groups()  # type: ignore[union-attr]  # it matches all but ""


class Register:
    """A name belongs to one sender for the whole run, even after a hook has moved the file away.

    A sender is a task, whichever attempt at it. Every call is safe to repeat.
    """

    def __init__(self, history: Iterable[Event], on_event: Callable[[Event], object]) -> None:
        self._on_event = on_event
        self._held: dict[str, dict[str, str]] = {}  # sender: {name given: name wanted}
        self._families: set[str] = set()
        self._numbers: defaultdict[str, count[int]] = defaultdict(lambda: count(1))
        self._released: defaultdict[str, list[str]] = defaultdict(list)
        for event in history:
            self._apply(event)

    def senders(self) -> list[str]:
        return [sender for sender, held in self._held.items() if held]

    def held_by(self, sender: str) -> dict[str, str]:
        return dict(self._held.get(sender, {}))

    def propose(self, wanted: str) -> str:
        """A name that nobody else has been offered. The disk may still have something of that name."""
        while True:
            released = self._released.get(wanted)
            name = released.pop() if released else numbered(wanted, next(self._numbers[wanted]))
            if family(name) not in self._families:
                self._families.add(family(name))
                return name

    def note(self, sender: str, what: str, wanted: str, name: str) -> None:
        self._apply((sender, what, wanted, name))
        self._on_event((sender, what, wanted, name))

    def _apply(self, event: Event) -> None:
        sender, what, wanted, name = event
        held = self._held.setdefault(sender, {})
        if what == "hold":
            held[name] = wanted
            self._families.add(family(name))
        elif held.pop(name, None):
            self._families.discard(family(name))
            self._released[wanted].append(name)
