"""How a part of the server shows its queues to `pyqs-manage`, the dashboard and the metrics."""

from typing import Any, Literal, Protocol, TypedDict

Action = Literal["cancel", "retry", "pause", "resume", "purge"]


class QueueSummary(TypedDict):
    name: str  # unique on the server: "tasks", "group:gpu", "beanstalk:emails", "gearman:resize"
    ready: int
    delayed: int
    running: int
    buried: int  # failed, and kept so that they can be retried
    paused: bool
    reason: str  # why the ready ones wait; empty if there are none


class QueueKeeper(Protocol):
    """Called on the loop's thread."""

    def describe_queues(self) -> list[QueueSummary]: ...

    def list_jobs(self, queue: str, limit: int) -> list[dict[str, Any]]:
        """Plain data with at least `id`, `state` and `note`, and `error` for one that failed."""

    def control(self, action: Action, queue: str, job: int | None) -> int:
        """Act on one job of one of its queues, or on all. Returns how many jobs that touched.

        `cancel` ends waiting and running jobs, `purge` drops waiting and buried ones, `retry` makes
        buried ones ready.
        """

    def candidates(self, action: Action, queue: str) -> list[Any]:
        """The jobs that `cancel`, `purge` or `retry` would touch now, running ones first."""

    def apply(self, action: Action, jobs: list[Any]) -> int:
        """Act on those that are still open to it. Returns how many jobs that touched."""
