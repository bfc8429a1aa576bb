"""The executor that `Cluster`, `connect` and `current().cluster` all are."""

import concurrent.futures
import copy
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from pyqs.config import PATIENCE
from pyqs.errors import UsageError
from pyqs.task import DEFAULT_TERMS, make_terms
from pyqs.wire.address import Address

if TYPE_CHECKING:  # the rest is imported where it is used: see `pyqs.cluster`
    from pyqs.client.client import Client
    from pyqs.client.collector import Collector
    from pyqs.client.tuples import TupleSpace

P = ParamSpec("P")
T = TypeVar("T")

_TERM_NAMES = ("priority", "group", "cpus", "gpus", "retries", "timeout")


class Executor(concurrent.futures.Executor):
    uri = ""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._terms = DEFAULT_TERMS

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `fn(*args, **kwargs)`, as they are now. A future among the arguments stands for its result."""
        return self._client.submit(self._terms, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """As the standard library's. Batches size themselves, so `chunksize` is checked but not needed."""
        for name, size in ("chunksize", chunksize), ("buffersize", buffersize):
            if size is not None and size < 1:
                raise ValueError(f"{name} must be at least 1")
        return self._start_map(fn, iterables, True, progress, return_exceptions).eager(timeout, buffersize)

    def imap(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """Like `map`, but it reads only a little ahead, and cancels the rest when the loop is left."""
        return self._start_map(fn, iterables, ordered, progress, return_exceptions).lazy()

    def options(self, **options: Any) -> Self:
        """The same cluster, with `priority`, `retries`, `timeout`, `group`, `cpus` or `gpus` for its tasks."""
        if unknown := options.keys() - set(_TERM_NAMES):
            raise UsageError(f"{unknown.pop()!r} is not an option of a task; they are {', '.join(_TERM_NAMES)}")
        view = copy.copy(self)
        view._terms = make_terms(**dict(zip(_TERM_NAMES, self._terms, strict=True)) | options)  # type: ignore[arg-type]
        vars(view)["_origin"] = self  # which shuts down when it is collected
        return view

    def cancel(self, future: Future[Any]) -> bool:
        """Cancel a task even if it is running. False if it had ended already."""
        from pyqs.client.future import TaskFuture

        if not isinstance(future, TaskFuture) or future._client is not self._client:
            raise UsageError("this future does not belong to this cluster")
        if not future.done() and self._client.stop(future.number, "cancel"):
            Future.cancel(future)
        return future.cancelled()

    @property
    def space(self) -> "TupleSpace":
        view = copy.copy(self._client.space)
        vars(view)["_origin"] = self
        return view

    def status(self) -> dict[str, Any]:
        """A snapshot of the server's state, as `pyqs-manage status --json` prints it."""
        snapshot: dict[str, Any] = self._client.link.ask("status")
        return snapshot

    def joblib_backend(self) -> Any:
        """For `joblib.parallel_config(backend=...)`."""
        from pyqs.client.joblib_backend import Backend

        return Backend(self, lambda: self._client.link.ask("count_cpus"))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._client.shutdown(wait, cancel_futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Under `asyncio.run`, Ctrl-C arrives as a cancellation.
        if isinstance(error, (KeyboardInterrupt, getattr(sys.modules.get("asyncio"), "CancelledError", ()))):
            self._client.abort()
        else:
            self.shutdown()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("inside a task, use pyqs.current().cluster")

    def _start_map(
        self,
        fn: Callable[..., Any],
        inputs: tuple[Iterable[Any], ...],
        ordered: bool,
        progress: bool,
        return_exceptions: bool,
    ) -> "Collector":
        from pyqs.client.collector import Collector
        from pyqs.client.feeder import Feeder
        from pyqs.client.progress import MapProgress

        self._client.check_open()
        total = min((len(each) for each in inputs if isinstance(each, Sized)), default=None) if progress else None
        bar = MapProgress(getattr(fn, "__name__", "map"), total, self.status) if progress else None
        feeder = Feeder(self._client, self._terms, fn, inputs)
        collector = Collector(feeder, ordered=ordered, return_exceptions=return_exceptions, progress=bar)
        collector.keep_alive = self
        return collector

    def _shut_down_when_forgotten(self) -> None:
        """As with `ProcessPoolExecutor`, what was submitted is finished before the interpreter exits."""
        weakref.finalize(self, self._client.post, "close").atexit = False
        threading._register_atexit(_finish, weakref.ref(self._client), os.getpid())  # type: ignore[attr-defined]


def _finish(reference: "weakref.ref[Client]", pid: int) -> None:
    if (client := reference()) and pid == os.getpid():
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            client.abort()
        else:
            client.shutdown(wait=True, cancel_futures=False)


def connect(uri: str, key: str | os.PathLike[str] | None = None, *, patience: float = PATIENCE) -> Executor:
    """An executor on a server that is already running. `patience` is for how long a cut link is dialled again."""
    from pyqs.client.client import Client
    from pyqs.wire.remote_link import RemoteLink

    address = Address.parse(uri)
    link = RemoteLink(address, os.fspath(key) if key else None, patience)
    link.open(wait=False)
    executor = Executor(Client(link))
    executor.uri = address.uri
    executor._shut_down_when_forgotten()
    return executor
