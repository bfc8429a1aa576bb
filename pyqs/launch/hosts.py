"""Named hosts: options of `Node`, kept under a name in one TOML file in the settings directory."""

import contextlib
import dataclasses
import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from pyqs import config
from pyqs.errors import UsageError
from pyqs.launch.description import Node

_VERSION = 1
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Node)}
_SAMPLE = f"""\
# Named hosts. A name can stand wherever an SSH host can, as in Cluster(hosts=["lab1"]).
# Each table takes the options of pyqs.Node. Options given in a script win over these.
version = {_VERSION}

# [lab1]
# ssh = "me@lab1.example.org:22"    # without this, the table's name is the host
# processes = 16
# directory = "~/work"
# setup = "source ~/venv/bin/activate"
# env = {{ OMP_NUM_THREADS = "1" }}
# nice = 10

# [batch]
# ssh = "login.example.org"
# slurm = {{ partition = "short", time = "1:00:00", cpus_per_task = 8 }}
# count = 4
"""


def hosts_file() -> Path:
    return config.directory("config") / "hosts.toml"


def write_sample() -> Path:
    """Write the file as a commented sample, unless it exists."""
    path = hosts_file()
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        file.write(_SAMPLE)
    return path


def named_hosts() -> dict[str, dict[str, Any]]:
    """The options under each name, as arguments for `Node`. They always include `ssh`."""
    path = hosts_file()
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the named hosts in {path}, which must be TOML in UTF-8: {error}") from None
    hosts = {}
    for name, table in tables.items():
        if isinstance(table, dict):
            hosts[name] = _options(path, name, table)
        elif name.lower() != "version":
            raise UsageError(f"{path}: `{name}` must come after a line that names its host, such as [lab1]")
        elif not isinstance(table, int):
            raise UsageError(f"{path}: `version` must be a whole number, as in version = {_VERSION}, not {table!r}")
        elif table != _VERSION:
            raise UsageError(f"{path} has version {table!r}, and this pyqs reads version {_VERSION}; upgrade pyqs")
    return hosts


def resolve(node: Node) -> Node:
    """If `node.ssh` is a name in the file, the node with what it leaves open filled in from there."""
    hosts = {name.lower(): options for name, options in named_hosts().items()} if node.ssh else {}
    if not (options := hosts.get((node.ssh or "").lower())):
        return node
    given = {name: value for name, value in vars(node).items() if name != "ssh" and value != _DEFAULTS[name]}
    try:
        merged = options | given
        for name in "env", "slurm":
            if isinstance(options.get(name), dict) and name in given:
                merged[name] = {**options[name], **given[name]}
        return Node(**merged)
    except UsageError as error:
        raise UsageError(f"{hosts_file()}, [{node.ssh}]: {error}") from None


def _options(path: Path, name: str, table: dict[str, Any]) -> dict[str, Any]:
    def local(file: object) -> object:
        return str(path.parent / os.path.expanduser(file)) if isinstance(file, str) else file

    options: dict[str, Any] = {"ssh": name} | {option.lower(): value for option, value in table.items()}
    for option, value in options.items():
        if option not in _DEFAULTS:
            close = difflib.get_close_matches(option, _DEFAULTS, 1)
            hint = f"did you mean `{close[0]}`?" if close else f"the options are {', '.join(_DEFAULTS)}"
            if isinstance(value, dict):
                hint = f'a name with a dot needs quotes, as in ["{name}.{option}"]'
            raise UsageError(f"{path}, [{name}]: there is no option `{option}`; {hint}")
        if option in ("load", "ssh_config"):
            options[option] = list(map(local, value)) if isinstance(value, list) else local(value)
    return options
