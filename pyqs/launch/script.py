"""The shell text that runs a command under a node's `env`, `directory`, `setup`, `python` and `nice`."""

import os
import shlex
import sys
from collections.abc import Sequence

from pyqs.launch.description import Node

MARK = "#pyqs:"
"""Starts the lines in which the script says how far it has come. Other lines are the shell's greetings."""

STARTED_IN = "PYQS_STARTED_IN"
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

SHELL = "command -v bash >/dev/null && exec bash; exec sh"
"""Starts what reads the script from standard input: bash if possible, since `setup` is usually written for it."""

# Functions travel as bytecode, so no other version will do. This much runs on any Python.
_CHECK = (
    "import sys; v = sys.version_info[:2]; sys.stderr.write('%s is Python %d.%d\\n' % ((sys.executable,) + v)); "
    "import _ssl, zlib; "
    f"sys.exit(v != {sys.version_info[:2]} or sys.implementation.name != '{sys.implementation.name}')"
)
# `ssh host command` reads no profile, so the usual homes of a Python may not be on its PATH.
_PYTHONS = [
    "python3",
    "python",
    f"python{VERSION}",
    shlex.quote(sys.executable),
    *(f"{folder}/bin/python{VERSION}" for folder in ("~/.local", "~/*conda*", "~/*forge*", "/usr/local", "/opt/*")),
    f"~/.pyenv/versions/{VERSION}.*/bin/python",
    f"~/.local/share/uv/python/*-{VERSION}.*/bin/python3",
]
# Nothing else would tell a `setup` that hangs that the connection is gone.
_WATCH = "(trap '' PIPE; while sleep 1 >/dev/null; do echo || kill 0; done) </dev/null 2>/dev/null & pyqs_watch=$!"


def script(node: Node, command: Sequence[str], *, python: bool) -> str:
    """With `python`, `command` is the arguments of the Python that is found.

    It is all one block, so the shell has read it to its end before the command takes over standard input.
    """
    lines = [_mark("login"), f'export {STARTED_IN}="$PWD"']
    lines += [f"export {name}={shlex.quote(value)}" for name, value in (node.env or {}).items()]
    if node.directory:
        lines += [_mark("directory"), f"CDPATH= cd -- {_path(node.directory)} || exit"]
    if node.setup:
        setup = shlex.quote(node.setup.replace("\r\n", "\n"))
        lines += [_mark("setup"), _WATCH, "trap 'kill $pyqs_watch' EXIT", "set -e", f"eval {setup} </dev/null >&2"]
        lines += ["set +e", "trap - EXIT", "kill $pyqs_watch"]
    words = [shlex.quote(word) for word in command]
    if python:
        lines += [_mark("python"), _find_python(node)]
        words.insert(0, '"$pyqs_python"')
    if node.nice:
        words.insert(0, f"nice -n {node.nice}")
    return "\n".join(["{", *lines, _mark("ready"), f"exec {' '.join(words)}", "}\n"])


def failure(node: Node, stage: str) -> str:
    """What it means that the script ended after marking `stage`."""
    if stage == "python":
        remedy = "install it, or name it with `python`"
        wanted = f"{node.python} is not a working Python {VERSION}" if node.python else f"found no Python {VERSION}"
        return f"no suitable Python: {wanted} with ssl and zlib; {remedy}"
    known = {"directory": f"cannot enter the directory {node.directory}", "setup": "`setup` failed"}
    return known.get(stage, "pyqs could not start there")


def _find_python(node: Node) -> str:
    return f"""pyqs_python= pyqs_seen=
for pyqs_try in {_path(node.python) if node.python else " ".join(_PYTHONS)}; do
    command -v "$pyqs_try" >/dev/null || continue
    pyqs_said=$("$pyqs_try" -S -c {shlex.quote(_CHECK)} </dev/null 2>&1) && pyqs_python=$pyqs_try && break
    pyqs_seen="$pyqs_seen\n$pyqs_said"
done
[ -n "$pyqs_python" ] || {{ printf '%s\\n' "$pyqs_seen" >&2; exit 1; }}"""


def _mark(stage: str) -> str:
    return f"printf '\\n%s\\n' '{MARK}{stage}'"


def _path(path: str | os.PathLike[str]) -> str:
    """Quoted, except that a leading `~` is the home directory there."""
    first, slash, rest = os.fspath(path).partition("/")
    return f'"$HOME"{shlex.quote(slash + rest)}' if first == "~" else shlex.quote(os.fspath(path))
