"""What users catch. Each class says whose fault it was."""

from concurrent.futures import BrokenExecutor
from pickle import PicklingError


class Error(Exception):
    """The base of every error that pyqs raises itself."""


class UsageError(Error, ValueError):
    """The call, the command line or the definition is wrong. Commands end with status 2."""


class NotPicklable(Error, PicklingError, TypeError):
    """Something in a call cannot be sent to another process."""


class Unreachable(Error, ConnectionError):
    """The peer cannot be reached, or the connection broke. Trying again may help."""


class Refused(Error):
    """The peer was reached and said no. Trying again will not help."""


class ClusterBroken(Error, BrokenExecutor):
    """No task can run any more: the nodes or the server are gone, or the initializer failed."""


class WorkerCrashed(Error):
    """A task killed the process that ran it."""


class TaskTimeout(Error):
    """A task ran past its `timeout` and was ended."""


class RemoteError(Error):
    """A task returned or raised something that cannot be brought here as itself."""


def exit_status(error: Error) -> int:
    return 2 if isinstance(error, UsageError) else 1


def kind_of(value: object) -> str:
    """For messages: "a list", "an int"."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


def rebuild(message: str, class_name: str) -> Error:
    """One of the errors above, from the two strings that stand for it on the wire."""
    known = {kind.__name__: kind for kind in Error.__subclasses__() if kind.__module__ == __name__}
    return known.get(class_name, Error)(message)
