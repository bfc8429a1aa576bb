"""When to submit another Slurm job, and when to give up. No I/O."""

from collections.abc import Mapping

_STRIKES = 3
_HEALTHY_SECONDS = 60
_FAILED = {"FAILED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
_ENDED = _FAILED | {"COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "REVOKED", "UNKNOWN"}


class Roster:
    def __init__(self, count: int) -> None:
        self.jobs: dict[str, float | None] = {}  # those queued or running, with when each was first seen to run
        self._count = self._owed = count  # the first jobs are owed whether or not there is work yet
        self._strikes = 0

    def wanted(self, has_work: bool) -> int:
        """How many jobs to submit now."""
        if self._strikes >= _STRIKES:
            return 0
        return self._count - len(self.jobs) if has_work else self._owed

    @property
    def is_hopeless(self) -> bool:
        return self._strikes >= _STRIKES and not self.jobs

    def submitted(self, job: str) -> None:
        self.jobs[job] = None
        self._owed = max(0, self._owed - 1)

    def refused(self) -> None:
        """Beside running jobs this is likely a limit on their number, and no fault."""
        self._strikes += not self.jobs

    def update(self, states: Mapping[str, str], now: float) -> dict[str, bool]:
        """Given what squeue lists: the jobs that have ended, and for each whether it failed."""
        ended = {}
        for job, started in list(self.jobs.items()):
            state = states.get(job, "UNKNOWN")
            if state in _ENDED:
                del self.jobs[job]
                ended[job] = state in _FAILED
                ran_well = not ended[job] or (started is not None and now - started > _HEALTHY_SECONDS)
                self._strikes = 0 if ran_well else self._strikes + 1
            elif state == "RUNNING" and started is None:
                self.jobs[job] = now
        return ended
