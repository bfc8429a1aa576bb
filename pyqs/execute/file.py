"""The calls that an execute file makes, and running the file."""

import contextlib
import dataclasses
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pyqs.errors import UsageError
from pyqs.execute.plan import Entry, Names, Plan, check_known, listed
from pyqs.launch.description import Node, PathName

_DEFAULTS = ("server", "node", "port", "log")
_reading: ContextVar[Plan] = ContextVar("the plan of the file that is being read")


def server(
    name: str,
    host: str | None = None,
    *,
    load: PathName | Iterable[PathName] | None = None,
    args: str | Iterable[object] | None = None,
    base: str | None = None,
    template: bool = False,
    **options: Any,
) -> None:
    """Define a server, which listens at `host` (localhost) and runs the definition files `load` with `args`.

    `options` are the flags of `pyqs-server`, and `ssh`, `ssh_config`, `ssh_client`, `directory`, `python`,
    `setup`, `env` and `nice`, as for a node.
    """
    named = {key: value for key, value in [("host", host), ("load", load), ("args", args)] if value is not None}
    _plan().servers.define(Entry(name, _captured(named | options), template), base)


def node(
    name: str, *, base: str | None = None, template: bool = False, members: Names | None = None, **options: Any
) -> None:
    """Define a node with the options of `pyqs.Node`, or with `members`, a name for several nodes."""
    check_known("node option", options, [field.name for field in dataclasses.fields(Node)])
    entry = Entry(name, _captured(options), template, None if members is None else listed(members))
    _plan().nodes.define(entry, base)


def default(**choices: Any) -> None:
    """What holds unless the command line says otherwise: `server`, `node`, `port`, and the folder `log`."""
    check_known("default", choices, _DEFAULTS)
    if choices.get("node") is not None:
        choices["node"] = listed(choices["node"])
    if choices.get("log") is not None:
        choices["log"] = os.path.join(_plan().folder, os.path.expanduser(choices["log"]))
    _plan().defaults.update(choices)


def default_clear(*names: str) -> None:
    default(**dict.fromkeys(names))


def usage(message: str) -> None:
    """Text for `pyqs-execute FILE --help`."""
    _plan().usage = message


def clear_server(*names: str) -> None:
    _plan().servers.clear(names)


def clear_node(*names: str) -> None:
    _plan().nodes.clear(names)


def read_bytes(file: PathName) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def read(file: str) -> Plan:
    path, text = os.path.abspath(file), read_bytes(file)
    plan = Plan(os.path.dirname(path))
    token = _reading.set(plan)
    sys.path.insert(0, plan.folder)
    try:
        with contextlib.chdir(plan.folder):
            exec(compile(text, path, "exec"), {"__name__": "__main__", "__file__": path})
        plan.check()
    except UsageError as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        raise UsageError(f"{file}, line {lines[-1]}: {error}" if lines else f"{file}: {error}") from None
    except Exception as error:
        from pyqs.packing.failures import user_traceback

        raise UsageError(f"{file} does not load:\n{user_traceback(error)}") from None
    finally:
        sys.path.remove(plan.folder)
        _reading.reset(token)
    return plan


def _plan() -> Plan:
    try:
        return _reading.get()
    except LookupError:
        raise UsageError("this call belongs in an execute file, which is run with: pyqs-execute FILE") from None


def _captured(options: dict[str, Any]) -> dict[str, Any]:
    """Values as they are now: a loop may go on to change a list, and a generator can be read only once."""

    def capture(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value

    return {key: capture(value) for key, value in options.items()}
