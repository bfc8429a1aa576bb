"""Failures, with those that are alike counted as one."""

from typing import Any

from pyqs.wire.messages import Failure

_KINDS_KEPT = 50
_EXAMPLES = 5
_OTHERS = Failure("raised", "Other failures", f"only {_KINDS_KEPT} kinds are told apart")


class FailureGroups:
    def __init__(self) -> None:
        self._groups: dict[str, dict[str, Any]] = {}

    def add(self, failure: Failure, task_id: int, count: int = 1) -> str:
        """Returns the name of the group that it has joined."""
        likeness = failure.likeness
        if likeness not in self._groups and len(self._groups) >= _KINDS_KEPT:
            likeness, failure = "", _OTHERS._replace(host=failure.host, task=failure.task)
        if likeness not in self._groups:
            self._groups[likeness] = {
                "count": 0,
                "error": failure.headline,
                "traceback": failure.traceback,
                "task": failure.task,
                "host": failure.host,
                "ids": [],
            }
        group = self._groups[likeness]
        group["count"] += count
        if len(group["ids"]) < _EXAMPLES:
            group["ids"].append(task_id)
        return likeness

    def remove(self, likeness: str, task_id: int) -> None:
        """A failed task is being tried again."""
        group = self._groups[likeness]
        group["count"] -= 1
        group["ids"] = [each for each in group["ids"] if each != task_id]
        if not group["count"]:
            del self._groups[likeness]

    def describe(self) -> list[dict[str, Any]]:
        """The commonest first. The words of each are those of its first failure."""
        groups = sorted(self._groups.values(), key=lambda group: -group["count"])
        return [group | {"ids": group["ids"][:]} for group in groups]
