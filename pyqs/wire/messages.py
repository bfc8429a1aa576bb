"""The shapes that tasks and outcomes have on the wire: plain tuples, since `marshal` carries nothing else.

Every task has a number. A *run* is a stretch of one `map`: it has `count` tasks with consecutive
numbers in one pickle, and can be cut anywhere without unpickling it.
"""

import re
from typing import Any, Literal, NamedTuple

from pyqs.task import Terms

Refs = tuple[str, ...]
"""The ids of the blobs that a pickle needs. A task's first is its context (see `packing.context`)."""

SINGLE = -1
"""The `offset` of a task that is not part of a run."""

Submission = tuple[int, int, int, bytes, Refs, Terms, str | None, bytes | None]
"""Owner to server: (number, count, offset into the run, pickle, refs, terms, note, journal key)."""

Assignment = tuple[int, int, int, bytes, Refs, float | None, int, str | None, bytes | None]
"""Server to worker: (id, count, offset into the run, pickle, refs, timeout, attempt, note, journal key)."""

Setting = tuple[int, list[str] | None, int]
"""Server to worker, for a whole batch: (cpus, the ids of its gpus if it has any, its owner's log level)."""

Outcome = tuple[int, int, bytes, Refs, tuple[Any, ...] | None]
"""Worker to server: (id, count, pickled result or exception, refs, `Failure` or None)."""

Delivery = tuple[int, int, int, bytes, tuple[Any, ...] | None]
"""Server to owner: (the submission's number, offset into the run, count, the outcome's pickle, its `Failure`)."""

Output = tuple[int, str | None, str, str]
"""What a task wrote: (id, note, "stdout" or "stderr" or "log", text). A log record is JSON."""

Chore = tuple[bytes, Refs]
"""An initialization or finalization task: (pickle, refs)."""


class Failure(NamedTuple):
    """Why a task has no result, in words that the server can show without unpickling anything."""

    kind: Literal["raised", "unloadable", "crashed", "timeout", "cancelled"]
    type_name: str
    message: str
    traceback: str = ""
    host: str = ""
    task: str = ""  # its number and note

    @property
    def summary(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name

    @property
    def headline(self) -> str:
        return self.summary.partition("\n")[0][:200]

    @property
    def likeness(self) -> str:
        """Equal for failures that read as one: the same error from the same line, or in the same words."""
        places = re.findall(r'File ".*", line \d+', self.traceback)
        return f"{self.type_name} {places[-1] if places else re.sub(r'[0-9]+', '', self.headline)}"


def task_label(number: int, note: str | None) -> str:
    return f"task {number} ({note})" if note else f"task {number}"


OWNER_SHIFT = 40
"""A task's id on the server is its owner's number, shifted by this, plus the number that its owner gave it."""


def number_of(task_id: int) -> int:
    return task_id & ((1 << OWNER_SHIFT) - 1)
