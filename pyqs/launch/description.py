"""`Node`: where a node runs and what it runs, for `Cluster` and the execute file alike."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyqs.errors import UsageError
from pyqs.node.settings import NodeSettings

PathName = str | os.PathLike[str]


@dataclass(kw_only=True, frozen=True)
class Node:
    processes: int | None = None
    load: PathName | Iterable[PathName] = ()
    group: str | Iterable[str] = ()
    loadavg: float | None = None
    gpus: int | Iterable[str | int] | None = None
    patience: float = 300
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
        if self.processes is not None and (not isinstance(self.processes, int) or self.processes < 1):
            raise UsageError(f"a node needs at least 1 process, not {self.processes!r}")
        for path in self.load_files:
            if not os.path.isfile(path):
                raise UsageError(f"there is no file {path} to load")

    @property
    def load_files(self) -> list[str]:
        paths = [self.load] if isinstance(self.load, str | os.PathLike) else self.load
        return [os.path.abspath(path) for path in paths]

    def settings(self, uri: str, key: str | None) -> NodeSettings:
        gpus = self.gpus
        return NodeSettings(
            uri=uri,
            key=key,
            processes=self.processes,
            load=self.load_files,
            groups=[self.group] if isinstance(self.group, str) else list(self.group),
            loadavg=self.loadavg,
            gpus=gpus if gpus is None or isinstance(gpus, int) else [str(gpu) for gpu in gpus],
            patience=self.patience,
        )
