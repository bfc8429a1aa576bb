"""From a node's `slurm` options to sbatch's flags."""

import re
from collections.abc import Mapping
from typing import Any

from pyqs.errors import UsageError

_OURS = {"wrap", "parsable", "wait", "W", "test-only", "quiet", "Q", "clusters", "M"}


def sbatch_flags(options: Mapping[str, Any]) -> list[str]:
    """True is a flag with no value, False and None leave the flag out, and a list is joined by commas."""
    flags = []
    for key, value in options.items():
        name = str(key).lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", name):
            raise UsageError(f'{key!r} is not an option of sbatch; write slurm={{"time": "1:00:00"}}, for example')
        if value is None or value is False:
            continue
        if name in _OURS:
            raise UsageError(f"pyqs cannot follow a job that is submitted with sbatch's `{name}`; leave that out")
        if name in ("array", "a") or (name in ("nodes", "N") and str(value) != "1"):
            raise UsageError(f"each job runs one node on one machine; ask for more with `count`, not `{name}`")
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        flags += [flag] if value is True else [flag, text] if len(name) == 1 else [f"{flag}={text}"]
    return flags
