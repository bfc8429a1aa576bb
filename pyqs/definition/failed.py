"""The definition's tasks that have failed for good, and what the user is told of them."""

import logging
from collections import Counter

from pyqs.definition.queue import FollowUp
from pyqs.packing.failures import describe
from pyqs.wire.messages import Failure

log = logging.getLogger("pyqs")

_KINDS_SHOWN = 50


class FailedTasks:
    """Each keeps its hooks, since it may be retried by hand."""

    def __init__(self) -> None:
        self._tasks: dict[int, tuple[FollowUp, Failure | None]] = {}  # with the failure, if nothing handles it
        self._kinds_shown: set[str] = set()

    def __contains__(self, number: int) -> bool:
        return number in self._tasks

    def add(self, number: int, follow_up: FollowUp, failure: Failure) -> None:
        """The first of each kind of failure that no `on_error` handles is shown in full."""
        unhandled = not follow_up.on_error and failure.kind != "cancelled"
        self._tasks[number] = follow_up, failure if unhandled else None
        if unhandled and failure.likeness not in self._kinds_shown and len(self._kinds_shown) < _KINDS_SHOWN:
            self._kinds_shown.add(failure.likeness)
            log.error("%s", describe(failure))

    def reopen(self, number: int) -> FollowUp:
        """The hooks of a task that is to run again. Its generator has stopped counting it."""
        return self._tasks.pop(number)[0]._replace(generator=None)

    def summary(self, added: int) -> str | None:
        """The unhandled failures by kind, if there are any."""
        if not (unhandled := [failure for _, failure in self._tasks.values() if failure]):
            return None
        first_of_kind = {failure.likeness: failure for failure in reversed(unhandled)}
        kinds = Counter(failure.likeness for failure in unhandled).most_common(_KINDS_SHOWN)
        lines = [f"{n:>7,} like {first_of_kind[kind].task}: {first_of_kind[kind].headline}" for kind, n in kinds]
        return "\n".join([f"{len(unhandled):,} of {added:,} tasks failed:", *lines])
