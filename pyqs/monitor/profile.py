"""The server's side of a profile run: it merges the workers' profiles and accounts for their time.

Workers time their tasks. The server knows when a worker holds tasks: what of that time is not in a task is
transfer, and the time in which it holds none is waiting.
"""

import io
import itertools
import os
import pstats
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pyqs.definition.runner import Runner
from pyqs.errors import UsageError
from pyqs.monitor.timeline import Track, write_trace
from pyqs.node.profiling import Profiled, Span, send_the_rest
from pyqs.server.records import WorkerRecord
from pyqs.task import Task
from pyqs.wire.endpoint import Call

MOST_SPANS = 200_000

_FUNCTIONS_SHOWN = 15
_MEANINGS = {
    "tasks": "inside the tasks' functions",
    "transfer": "pickling, and on the way to and from the server",
    "waiting": "starting up, or with no task to run",
    "unprofiled": "in nested or clients' tasks, or in a worker that was lost",
}


@dataclass
class _Account:
    track: Track
    since: float
    state: str = "waiting"
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    serial: int = 0

    def enter(self, state: str, now: float) -> None:
        self.seconds[self.state] += now - self.since
        self.state, self.since = state, now

    def settle(self, in_tasks: float, now: float) -> None:
        """The worker has explained the time for which it has been "holding" tasks."""
        self.enter(self.state, now)
        self.seconds["tasks"] += in_tasks
        self.seconds["transfer"] += max(0, self.seconds.pop("holding", 0) - in_tasks)


class Profile:
    def __init__(self, runner: Runner, directory: Path) -> None:
        self._runner, self._hub, self._directory = runner, runner.hub, directory.absolute()
        _check_writable(self._directory)
        self._stats = pstats.Stats()
        self._accounts: dict[WorkerRecord, _Account] = {}
        self._tries = 0
        self._started = time.monotonic()
        runner.server.queue.wrap = lambda call: (Profiled(call[0]), call[1], call[2])
        runner.server.set_finalization_task(Task(send_the_rest))  # first, in case one of the user's fails
        self._hub.loop.call(self._watch)

    def finish(self) -> str:
        """Write the files, once the nodes have left, and return what there is to say."""
        self._hub.loop.call(self._stop_watching)
        if not self._tries:
            return "Profile: no task has run, so nothing was written"
        stats_file, trace_file = _unused_names(self._directory)
        try:
            self._stats.dump_stats(stats_file)
            with trace_file.open("w", encoding="utf-8") as file:
                write_trace(file, [account.track for account in self._accounts.values()], self._started)
        except OSError as error:
            self._runner.status = 1
            where = f"Cannot write the profile to {self._directory}: {error.strerror}"
        else:
            cut = f", cut after {MOST_SPANS:,} tasks" if self._tries > MOST_SPANS else ""
            where = f"Functions: {stats_file}\nTimeline:  {trace_file}{cut}"
        return "\n\n".join([self._breakdown(), self._top(), where])

    def _breakdown(self) -> str:
        accounts = self._accounts.values()
        seconds = {name: sum(account.seconds[name] for account in accounts) for name in _MEANINGS}
        seconds["unprofiled"] += sum(account.seconds["holding"] for account in accounts)
        total, elapsed, hooks = sum(seconds.values()), time.monotonic() - self._started, self._runner.hook_seconds
        lines = [f"Profile: {_counted(self._tries, 'call')} on {_counted(len(accounts), 'worker')} in {elapsed:,.2f} s"]
        lines += [
            f"{name:<11}{seconds[name]:>10,.3f} s {seconds[name] / total:>6.1%} of the workers' time: {meaning}"
            for name, meaning in _MEANINGS.items()
            if seconds[name] or name != "unprofiled"
        ]
        lines.append(f"{'hooks':<11}{hooks:>10,.3f} s {hooks / elapsed:>6.1%} of the server's time: the tasks' hooks")
        return "\n".join(lines)

    def _top(self) -> str:
        text = self._stats.stream = io.StringIO()  # type: ignore[attr-defined]
        self._stats.strip_dirs().sort_stats(pstats.SortKey.TIME).print_stats(_FUNCTIONS_SHOWN)
        return text.getvalue().strip("\n")

    # The loop's thread

    def _watch(self) -> None:
        hub = self._hub
        hub.welcome["profile"] = True
        hub.methods.offer(self.add_profile)
        hub.loop.after_turn.append(self._look_at_workers)
        hub.nodes.on_worker_gone.append(lambda worker: self._account(worker).enter("gone", hub.loop.now))

    def _stop_watching(self) -> None:
        self._hub.loop.after_turn.remove(self._look_at_workers)
        for account in self._accounts.values():
            account.enter("gone", self._hub.loop.now)

    def _look_at_workers(self) -> None:
        for node in self._hub.dispatcher.nodes.values():
            for worker in node.workers.values():
                claim = worker.claim
                state = "waiting" if not claim else "unprofiled" if claim.owner.number else "holding"
                if (account := self._account(worker)).state != state:
                    account.enter(state, self._hub.loop.now)

    def _account(self, worker: WorkerRecord) -> _Account:
        if worker not in self._accounts:
            track = Track(worker.node.number, worker.node.host, worker.number)
            self._accounts[worker] = _Account(track, self._hub.loop.now)
        return self._accounts[worker]

    def add_profile(
        self, call: Call, sender: tuple[str, int], serial: int, stats: dict[Any, Any], spans: list[Span], sent: float
    ) -> None:
        worker = self._hub.workers.find(*sender)
        if not worker or serial <= (account := self._account(worker)).serial:
            return
        account.serial = serial
        account.settle(sum(end - start for _, _, start, end in spans), self._hub.loop.now)
        account.track.compare_clocks(sent, time.monotonic())
        account.track.spans += spans[: max(0, MOST_SPANS - self._tries)]
        self._tries += len(spans)
        if stats:  # `pstats` takes anything that looks like a profiler
            self._stats.add(SimpleNamespace(create_stats=lambda: None, stats=stats))  # type: ignore[arg-type]


def _check_writable(directory: Path) -> None:
    """Before the run, and not after hours of it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot keep a profile in {directory}: {error.strerror}; see --profile-to") from None
    if not os.access(directory, os.W_OK):
        raise UsageError(f"cannot keep a profile in {directory}: it is read-only; see --profile-to")


def _unused_names(directory: Path) -> tuple[Path, Path]:
    """An earlier profile is what the new one will be compared with."""
    stems = (f"pyqs-profile-{number}" for number in itertools.count(1))
    pairs = ((directory / f"{stem}.pstats", directory / f"{stem}.trace.json") for stem in stems)
    return next(pair for pair in pairs if not any(map(Path.exists, pair)))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
