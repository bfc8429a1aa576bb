"""From an entry's options to what is started: a `Node`, or a `ServerSpec`."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pyqs.config import DEFAULT_PORT
from pyqs.errors import UsageError
from pyqs.execute.plan import Entry, check_known
from pyqs.launch.description import Node
from pyqs.wire.address import LOOPBACK, Address

ServerParser = Callable[[], argparse.ArgumentParser]
"""Gives the parser of `pyqs-server`. That imports the whole server, so it is asked for only when needed."""

SENT_OPTIONS = ("key", "acl")
"""Files on this machine, even if the server runs on another."""

_PLACE = ("ssh", "ssh_config", "ssh_client", "directory", "python", "setup", "env", "nice", "patience")
_ALWAYS_KNOWN = ("load", "args", "host", "port", *_PLACE)
_NOT_IN_A_FILE = ("files", "help", "version", "detach")
_PATH_METAVARS = ("PATH", "FILE", "DIR")
_PATIENCE = 30  # shorter than a node's: until a remote server has ended, its run cannot be resumed


@dataclass
class ServerSpec:
    files: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # by the names of `pyqs-server`'s flags
    args: list[str] = field(default_factory=list)
    place: Node = field(default_factory=Node)  # where and how its process runs

    def argv(self, flags: Iterable[str] = ()) -> list[str]:
        return [*self.files, *flags, *(_flag(*option) for option in self.options.items()), "--", *self.args]

    def address(self) -> Address:
        """Where it listens if somebody else has started it."""
        if "unix" in self.options:
            return Address(path=self.options["unix"])
        return Address(self.options.get("host", LOOPBACK), self.options.get("port", DEFAULT_PORT))


def node_of(entry: Entry, folder: str) -> Node:
    with _blaming("node", entry):
        node = _node(entry.options, folder)
        resolved(node).check_count()
        return node


def resolved(node: Node) -> Node:
    """With the options of its named host, if it has one."""
    if node.ssh is None:
        return node
    from pyqs.launch import hosts

    return hosts.resolve(node)


def server_of(entry: Entry, folder: str, parser: ServerParser) -> ServerSpec:
    with _blaming("server", entry):
        options = {key: value for key, value in entry.options.items() if value is not None}
        place = _node({key: options.pop(key) for key in _PLACE if key in options}, folder)
        place = replace(resolved(place), patience=entry.options.get("patience", _PATIENCE))
        files, args = _paths(options.pop("load", []), folder), options.pop("args", [])
        if "port" in options:
            options["port"] = port_number(options["port"])
        if not isinstance(options.get("host", ""), str):
            raise UsageError(f"host must be a name or an address, not {options['host']!r}")
        if options.keys() - _ALWAYS_KNOWN:
            options = _checked_flags(options, parser(), folder, remote=bool(place.ssh))
        return ServerSpec(files, options, shlex.split(args) if isinstance(args, str) else list(map(str, args)), place)


def check_server_option_names(entry: Entry, parser: ServerParser) -> None:
    if entry.options.keys() - _ALWAYS_KNOWN:
        with _blaming("server", entry):
            check_known("server option", entry.options, sorted({*_ALWAYS_KNOWN, *_actions(parser())}))


def port_number(value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) > 65535:
        raise UsageError(f"{value!r} is not a port; choose one from 0 to 65535")
    return int(str(value))


def _node(options: dict[str, Any], folder: str) -> Node:
    options = {key: value for key, value in options.items() if value is not None}
    options["load"] = _paths(options.get("load", []), folder)
    local_paths = {"ssh_config"}
    if "ssh" not in options:
        local_paths |= {"directory", "python"} if os.sep in str(options.get("python")) else {"directory"}
    options |= {key: _path(options[key], folder) for key in local_paths & options.keys()}
    return Node(**options)


def _checked_flags(
    options: dict[str, Any], parser: argparse.ArgumentParser, folder: str, *, remote: bool
) -> dict[str, Any]:
    """Without the switches that are off. Paths on this machine start at `folder`."""
    actions, checked = _actions(parser), {}
    parser.exit_on_error = False
    for key, value in options.items():
        action = actions[key]
        if action.nargs == 0 and not isinstance(value, bool):
            raise UsageError(f"{key} must be True or False, not {value!r}")
        if action.nargs is None and isinstance(value, bool | list | dict):
            raise UsageError(f"{key} needs a value, not {value!r}; see {_flag(key, True)} in pyqs-server --help")
        if value is False:
            continue
        is_local_path = key in SENT_OPTIONS if remote else action.metavar in _PATH_METAVARS
        checked[key] = _path(value, folder) if is_local_path else value
        try:
            parser.parse_args([_flag(key, value)])
        except argparse.ArgumentError as error:
            raise UsageError(f"{key}: {error.message}") from None
    return checked


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {action.dest: action for action in parser._actions if action.dest not in _NOT_IN_A_FILE}


def _flag(key: str, value: object) -> str:
    return f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")


def _paths(value: Any, folder: str) -> list[str]:
    return [_path(path, folder) for path in (value if isinstance(value, list) else [value])]


def _path(value: Any, folder: str) -> str:
    return os.path.join(folder, os.path.expanduser(value))


@contextlib.contextmanager
def _blaming(kind: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:  # which a `UsageError` is too
        raise UsageError(f"{kind} {entry.name!r}: {error}") from None
