"""`Node`: where a node runs and what it runs, for `Cluster` and the execute file alike."""

import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pyqs.config import PATIENCE
from pyqs.errors import UsageError
from pyqs.launch.sbatch import sbatch_flags
from pyqs.launch.ssh.destination import Destination
from pyqs.node.settings import NodeSettings

PathName = str | os.PathLike[str]


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in str(value)


def _is_one_or_many(value: object) -> bool:
    return _is_text(value) or (isinstance(value, Iterable) and all(map(_is_text, value)))


def _is_count_or_ids(value: Any) -> bool:
    return value >= 0 if _is_whole(value) else isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _is_environment(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)) and (_is_text(text) or _is_whole(text))
        for name, text in value.items()
    )


_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "processes": (lambda value: _is_whole(value) and value >= 1, "a whole number from 1 up"),
    "load": (_is_one_or_many, "a path or a list of paths"),
    "group": (_is_one_or_many, "a name or a list of names"),
    "loadavg": (lambda value: isinstance(value, int | float) and value >= 0, "a number from 0 up"),
    "gpus": (_is_count_or_ids, "a count or a list of ids"),
    "patience": (lambda value: isinstance(value, int | float) and value >= 0, "a number of seconds"),
    "ssh_config": (_is_text, "a path"),
    "ssh_client": (lambda value: value in ("ssh", "asyncssh"), '"ssh" or "asyncssh"'),
    "slurm": (lambda value: isinstance(value, Mapping), "a dict of sbatch's options"),
    "count": (lambda value: _is_whole(value) and value >= 1, "a whole number from 1 up"),
    "directory": (_is_text, "a path"),
    "python": (_is_text, "a path"),
    "setup": (lambda value: isinstance(value, str) and _is_text(value), "shell text"),
    "env": (_is_environment, "a dict from names of variables to text"),
    "nice": (lambda value: _is_whole(value) and -20 <= value <= 19, "a whole number from -20 to 19"),
}


@dataclass(kw_only=True, frozen=True)
class Node:
    """A node on this machine, on the host `ssh`, or in each of `count` jobs with the sbatch options `slurm`."""

    processes: int | None = None
    load: PathName | Iterable[PathName] = ()
    group: str | Iterable[str] = ()
    loadavg: float | None = None
    gpus: int | Iterable[str | int] | None = None
    patience: float = PATIENCE
    ssh: str | None = None
    ssh_config: PathName | None = None
    ssh_client: str | None = None
    slurm: Mapping[str, Any] | None = None
    count: int = 1
    directory: PathName | None = None
    python: PathName | None = None
    setup: str | None = None
    env: Mapping[str, str] | None = None
    nice: int | None = None

    def __post_init__(self) -> None:
        for name in "load", "group", "gpus":
            if isinstance(value := getattr(self, name), Iterator):  # it is read more than once
                object.__setattr__(self, name, tuple(value))
        for name, (is_valid, wanted) in _RULES.items():
            value = getattr(self, name)
            if not (value is None and getattr(Node, name) is None) and not is_valid(value):
                raise UsageError(f"a node's `{name}` must be {wanted}, not {value!r}")
        for path in self.load_files:
            if not os.path.isfile(path):
                raise UsageError(f"there is no file {path} to load")
        if self.ssh is not None:
            Destination.parse(self.ssh)
        elif self.ssh_config or self.ssh_client:
            raise UsageError("`ssh_config` and `ssh_client` need a host; give `ssh` too")
        if self.ssh_config and not os.path.exists(os.path.expanduser(self.ssh_config)):
            raise UsageError(f"there is no SSH configuration file {self.ssh_config}")
        if self.env:
            object.__setattr__(self, "env", {name: str(value) for name, value in self.env.items()})
        if self.slurm is not None:
            sbatch_flags(self.slurm)
        if self.ssh is None:  # a named host may yet bring `slurm`
            self.check_count()

    def check_count(self) -> None:
        if self.slurm is None and self.count != 1:
            raise UsageError("`count` is a number of Slurm jobs; give `slurm` too, or ask for more `processes`")

    @property
    def is_local(self) -> bool:
        return self.ssh is None and self.slurm is None

    @property
    def load_files(self) -> list[str]:
        paths = [self.load] if isinstance(self.load, str | os.PathLike) else self.load
        return [os.path.abspath(os.path.expanduser(path)) for path in paths]

    def settings(self, uri: str, key: str | None) -> NodeSettings:
        gpus: Any = self.gpus
        return NodeSettings(
            uri=uri,
            key=key,
            processes=self.processes and int(self.processes),
            load=self.load_files,
            groups=[self.group] if isinstance(self.group, str) else list(self.group),
            loadavg=self.loadavg,
            gpus=None if gpus is None else int(gpus) if _is_whole(gpus) else [str(gpu) for gpu in gpus],
            patience=self.patience,
        )
