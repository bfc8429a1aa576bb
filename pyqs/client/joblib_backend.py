"""Lets joblib, and so scikit-learn, run its batches as tasks."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

if TYPE_CHECKING:
    from pyqs.client.executor import Executor


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, executor: "Executor", count_cpus: Callable[[], int]) -> None:
        super().__init__(nesting_level=0)
        self._executor, self._count_cpus = executor, count_cpus
        self._futures: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        # With 1, joblib would run everything in this process.
        return n_jobs if n_jobs > 0 else max(2, self._count_cpus() + 1 + n_jobs)

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object]) -> Future[Any]:
        future: Future[Any]
        try:
            future = self._executor.submit(func)
        except Exception as error:  # joblib submits from callbacks, where raising would leave it waiting
            future = Future()
            future.set_exception(error)
            callback(future)
            return future
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._futures):
            self._executor.cancel(future)
