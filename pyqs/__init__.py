"""Run many Python computations on your own cores, on SSH hosts or through Slurm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyqs.errors import Error, RemoteError, TaskTimeout, WorkerCrashed
from pyqs.marks import define_server, option_parser
from pyqs.task import WAIT, NamedTask, Task

if TYPE_CHECKING:
    from pyqs.client.current import current
    from pyqs.client.executor import connect
    from pyqs.cluster import Cluster
    from pyqs.command import CommandTask
    from pyqs.files import FileList, Temporary, Transfer
    from pyqs.launch.description import Node

__version__ = "0.1.0"

__all__ = [
    "WAIT",
    "Cluster",
    "CommandTask",
    "Error",
    "FileList",
    "NamedTask",
    "Node",
    "RemoteError",
    "Task",
    "TaskTimeout",
    "Temporary",
    "Transfer",
    "WorkerCrashed",
    "connect",
    "current",
    "define_server",
    "option_parser",
]

# Imported on first use: start-up stays short, and a bare host never imports what it was not sent.
_HOMES = {
    "Cluster": "pyqs.cluster",
    "CommandTask": "pyqs.command",
    "FileList": "pyqs.files",
    "Node": "pyqs.launch.description",
    "Temporary": "pyqs.files",
    "Transfer": "pyqs.files",
    "connect": "pyqs.client.executor",
    "current": "pyqs.client.current",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pyqs' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value
