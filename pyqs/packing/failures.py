"""A task's exception on its way from the worker to the task's owner."""

import linecache
import os
import re
import sys
import traceback
from concurrent.futures import CancelledError
from typing import Any

from pyqs.errors import RemoteError, TaskTimeout, WorkerCrashed, kind_of
from pyqs.packing import parcel
from pyqs.packing.pickler import Pickler
from pyqs.wire.messages import Failure

LOAD_ERRORS = (Exception, SystemExit)
"""Unpickling imports modules, and one that is also a program may exit."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_TEXT = 20_000
_OUR_OWN = {"crashed": WorkerCrashed, "timeout": TaskTimeout}
_FRAME_WITHOUT_SOURCE = re.compile(r'^( +)File "(.+)", line (\d+), in .*\n(?!\1  )', re.MULTILINE)


class RemoteTraceback(Exception):
    """The `__cause__` of a task's exception: where it was raised."""


def user_traceback(error: BaseException) -> str:
    """The traceback of an error in the user's code, without the frames of pyqs or the import system."""
    report = traceback.TracebackException.from_exception(error, compact=True)
    pending: list[traceback.TracebackException | None] = [report]
    while pending:
        if part := pending.pop():
            part.stack[:] = [f for f in part.stack if not f.filename.startswith((_PACKAGE, "<frozen "))]
            pending += [part.__cause__, part.__context__, *(part.exceptions or ())]
    return _shorten("".join(report.format()).rstrip())


def pack(error: BaseException, pickler: Pickler, host: str, *, loading: bool = False) -> tuple[bytes, Failure]:
    """The pickled exception, and the same in words. `loading` means that the task had not begun."""
    text = user_traceback(error)
    if isinstance(error, SystemExit):  # raised at the owner, it would end the owner
        return b"", Failure("crashed", "WorkerCrashed", f"called sys.exit({error.code!r})", text)
    if isinstance(error, ModuleNotFoundError) and error.name and str(error.msg).startswith("No module named"):
        error.msg += f" on {host}, in {sys.executable}; install it there"
        error.args = (error.msg,)
        text = user_traceback(error)
    elif loading:
        error = RemoteError(f"the task could not be unpickled on {host}: {_summary(error)}")
    failure = Failure("unloadable" if loading else "raised", type(error).__name__, _message(error), text)
    if isinstance(error, KeyboardInterrupt):
        return pickler.parcel(RemoteError("the task raised KeyboardInterrupt")), failure
    try:
        return _pickle_exception(error, pickler), failure
    except Exception as problem:
        stand_in = RemoteError(f"the task raised {failure.summary}, which could not be pickled: {problem}")
        return pickler.parcel(stand_in), failure


def unpicklable_result(value: object, problem: BaseException) -> RemoteError:
    return RemoteError(f"the task's result, {kind_of(value)}, could not be pickled: {_summary(problem)}")


def unloadable_result(problem: BaseException) -> RemoteError:
    error = RemoteError(f"the task's result could not be unpickled here: {_summary(problem)}")
    error.__cause__ = problem
    return error


def unpack(data: bytes, failure: Failure) -> BaseException:
    """The exception to raise at the owner, with the host and the remote traceback attached."""
    if failure.kind == "cancelled":
        return CancelledError(f"{failure.task} was cancelled")
    error: BaseException
    if failure.kind in _OUR_OWN:
        error = _OUR_OWN[failure.kind](f"{failure.task} on {failure.host} {failure.message}")
    else:
        try:
            error = parcel.load(data)
        except LOAD_ERRORS as problem:
            reason = _summary(problem)
            error = RemoteError(f"the task raised {failure.summary}, which could not be unpickled here: {reason}")
    if failure.traceback:
        object.__setattr__(error, "__cause__", RemoteTraceback(describe(failure)))
    return error


def describe(failure: Failure) -> str:
    if failure.kind in _OUR_OWN:
        return f"{failure.task} on {failure.host} {failure.message}\n{failure.traceback}".rstrip()
    details = _FRAME_WITHOUT_SOURCE.sub(_add_source, failure.traceback)
    if failure.message not in details:
        details = f"{details}\n{failure.summary}".lstrip()
    return f"{failure.task} failed on {failure.host}:\n{details}"


def _add_source(frame: re.Match[str]) -> str:
    """The worker has no copy of a script or a notebook cell, but the owner has."""
    line = linecache.getline(frame[2], int(frame[3])).strip()
    return frame[0] + (f"{frame[1]}  {line}\n" if line else "")


def _pickle_exception(error: BaseException, pickler: Pickler) -> bytes:
    try:
        return pickler.parcel(error)
    except Exception:
        # One lock or open file among its attributes should not cost the exception its class.
        error.args = tuple(_or_repr(value, pickler) for value in error.args)
        vars(error).update({name: _or_repr(value, pickler) for name, value in vars(error).items()})
        return pickler.parcel(error)


def _or_repr(value: Any, pickler: Pickler) -> Any:
    try:
        pickler.parcel(value)
    except Exception:
        return repr(value)
    return value


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}"


def _message(error: BaseException) -> str:
    try:
        return _shorten(str(error))
    except Exception:
        return "(its __str__ failed)"


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
