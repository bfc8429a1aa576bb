"""A server's progress, drawn from its snapshots, in its own process or in another."""

from collections.abc import Callable
from typing import Any

from pyqs.client.progress import Meter, Reading

_QUIET_SECONDS = 2.0


class Display(Meter):
    """Use it in a `with` block, and let it `watch` the server's `status`.

    Print through `sys.stdout` and `sys.stderr` meanwhile. A server whose output is shown beside it should be
    started with `--no-progress`.
    """

    def __init__(self, *, plain: bool = False) -> None:
        super().__init__(quiet=_QUIET_SECONDS, plain=plain)

    def watch(self, status: Callable[[], dict[str, Any]]) -> None:
        """Call `status` from a thread, whenever there is something to draw, until it raises a `pyqs.Error`."""
        self.follow(lambda: reading_of(status()))


def reading_of(snapshot: dict[str, Any]) -> Reading:
    tasks = snapshot["tasks"]
    total = None if snapshot["more_to_come"] else tasks["added"] - tasks["cancelled"]
    running, nodes, is_stuck = tasks["running"], len(snapshot["nodes"]), snapshot["seconds_left"] is None
    return Reading(tasks["done"], tasks["failed"], total, snapshot["rate"], running, nodes, is_stuck)
