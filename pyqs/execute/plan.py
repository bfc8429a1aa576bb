"""What an execute file has said, and the rules for choosing from it. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from pyqs.errors import UsageError

Names = str | Iterable[str]


@dataclass
class Entry:
    name: str
    options: dict[str, Any]
    template: bool = False
    members: list[str] | None = None  # makes it a set of nodes


class Entries:
    """The servers or the nodes of a file, in order."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.by_name: dict[str, Entry] = {}

    def define(self, entry: Entry, base: str | None) -> None:
        """A name that is used again amends its entry, and moves it to the end."""
        name, earlier = entry.name, self.by_name.get(entry.name)
        if not isinstance(name, str) or not name.strip() or "," in name:
            raise UsageError(f"the name of a {self.kind} must be a string with no comma, not {name!r}")
        if entry.members is not None and (entry.options or entry.template or base is not None):
            raise UsageError(f"{name!r} has members, so it takes nothing else; give options to the members")
        if earlier and (base is not None or (earlier.members is None) != (entry.members is None)):
            raise UsageError(f"there is a {self.kind} {name!r} already; rename one, or call clear_{self.kind} first")
        if base is not None:
            parent = self.find(base)
            if parent.members is not None:
                raise UsageError(f"{base!r} is a set of nodes, and cannot be a base; name one of its members")
            entry.options = parent.options | entry.options
        elif earlier:
            entry.options = earlier.options | entry.options
            entry.template |= earlier.template
            del self.by_name[name]
        self.by_name[name] = entry

    def find(self, name: str) -> Entry:
        check_known(self.kind, [name], self.by_name)
        return self.by_name[name]

    def clear(self, names: Iterable[str]) -> None:
        for name in names:
            del self.by_name[self.find(name).name]

    def choose(self, names: list[str] | None) -> list[Entry]:
        """What those names would start, each entry once. With None, all that can start."""
        if names is None:
            return [entry for entry in self.by_name.values() if not entry.template and entry.members is None]
        seen: dict[str, Entry] = {}
        for name in names:
            self._gather(name, seen, [])
        return [entry for entry in seen.values() if entry.members is None]

    def _gather(self, name: str, seen: dict[str, Entry], within: list[str]) -> None:
        entry = self.find(name)
        if name in within:
            raise UsageError(f"the set {name!r} contains itself: {' > '.join([*within, name])}")
        if entry.template:
            raise UsageError(f"the {self.kind} {name!r} is a template and never starts; define one with base={name!r}")
        if name not in seen:
            seen[name] = entry
            for member in entry.members or ():
                self._gather(member, seen, [*within, name])


@dataclass
class Plan:
    folder: str  # of the file; its relative paths start here
    servers: Entries = field(default_factory=lambda: Entries("server"))
    nodes: Entries = field(default_factory=lambda: Entries("node"))
    defaults: dict[str, Any] = field(default_factory=dict)
    usage: str = ""

    def check(self) -> None:
        """Names that are wrong in parts of the file that this run does not use are errors too."""
        self.server(None)
        self.chosen_nodes(None)
        self.nodes.choose([entry.name for entry in self.nodes.by_name.values() if entry.members])

    def server(self, name: str | None) -> Entry | None:
        name = self.defaults.get("server") if name is None else name
        return next(iter(self.servers.choose(None if name is None else [name])), None)

    def chosen_nodes(self, names: list[str] | None) -> list[Entry]:
        return self.nodes.choose(self.defaults.get("node") if names is None else names)

    def port(self, server: Entry | None) -> Any:
        return (server.options if server else {}).get("port", self.defaults.get("port"))


def listed(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)


def check_known(kind: str, names: Iterable[object], known: Collection[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            import difflib

            close = difflib.get_close_matches(str(name), known, n=1)
            choices = f"choose from: {', '.join(known)}" if known else "none is defined"
            hint = f"did you mean {close[0]!r}?" if close else choices
            raise UsageError(f"there is no {kind} {name!r}; {hint}")
