"""Slurm jobs, kept from the host that runs `sbatch`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyqs.errors import Error
from pyqs.launch.host.boot import DOOR
from pyqs.launch.host.job import ORDER, node_id
from pyqs.launch.host.roster import Roster
from pyqs.launch.pipe import Tail
from pyqs.launch.script import SHELL, STARTED_IN
from pyqs.wire.address import Address
from pyqs.wire.keys import tls_context
from pyqs.wire.stream import Listener

if TYPE_CHECKING:
    from pyqs.launch.host.keeper import Keeper

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0  # Slurm's controller is shared, so it is asked less and less often
_COMMAND_SECONDS = 120
_LOG_PIECE = 1 << 16
# Slurm accepts some jobs that it cannot start, however long they wait. These are squeue's reasons for them.
_STUCK = re.compile(r"Partition|Invalid|BadConstraints|PerJob|NotAllowed|NeverSatisfied")


class Jobs:
    def __init__(self, folder: str, order: dict[str, Any]) -> None:
        self._sent, self._order = folder, order
        self._roster = Roster(order["count"])
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None  # made after the fork: Python 3.13.0 cannot start an older one
        self._shared: Path | None = None
        self._trouble = ""
        self._stuck_for: set[str] = set()
        self._log_offsets: dict[str, int] = {}  # how much of each job's log is passed on; for the loop's thread

    def start(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        # The temporary folder is this host's alone, but jobs see the directory in which they were submitted.
        try:
            shared = self._shared = Path(tempfile.mkdtemp(prefix=".pyqs-", dir=os.getcwd()))
        except OSError as error:
            raise Error(f"cannot write in {os.getcwd()}: {error.strerror}; choose another `directory`") from None
        shutil.copytree(self._sent, shared, ignore=lambda at, _: [DOOR] * (at == self._sent), dirs_exist_ok=True)
        tls = tls_context(str(shared / "key.pem"), server=True)
        port = Listener(keeper.loop, Address("0.0.0.0", 0), keeper.relay, tls=tls).address.port
        (shared / ORDER).touch(0o600)
        (shared / ORDER).write_text(json.dumps([self._order["settings"], _own_names(), port]))
        keeper.on_note = self._hear
        self._thread = threading.Thread(target=self._tend)  # Slurm's commands can take long to answer
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        if self._roster.jobs:
            with contextlib.suppress(Error):  # a job that remains ends with its node's patience
                _run(["scancel", *self._roster.jobs])
        if self._shared:
            shutil.rmtree(self._shared, ignore_errors=True)

    def _tend(self) -> None:
        if not self._submit():
            self._report("failed", self._trouble)
            return
        self._report("up")
        pause = _FIRST_PAUSE
        while not self._roster.is_hopeless:
            while self._roster.wanted(self._keeper.has_work) and not self._stopping.is_set() and self._submit():
                pause = _FIRST_PAUSE
            if self._stopping.wait(pause):
                return
            pause = min(1.5 * pause, _LONGEST_PAUSE) if self._roster.jobs or self._trouble else _FIRST_PAUSE
            if self._roster.jobs:
                self._look()
        self._report("failed", self._trouble)

    def _submit(self) -> bool:
        assert self._shared
        home = shlex.quote(str(self._shared))
        job_script = (
            f'#!/bin/sh\nexport PYQS_JOB_FOLDER={home}\nexec <"$PYQS_JOB_FOLDER/start.sh" >/dev/null\n{SHELL}\n'
        )
        log = f"{str(self._shared).replace('%', '%%')}/%j.log"
        # Later flags win, so the user's may replace these.
        flags = ["--parsable", "--job-name=pyqs", "--no-requeue", f"--output={log}", *self._order["sbatch"]]
        try:
            answer = _run(["sbatch", *flags], job_script)
            job = answer.strip().rpartition("\n")[2].partition(";")[0]
            if not job.isdigit():
                raise Error(f"sbatch gave no job number:\n    {answer}")
        except Error as error:
            self._roster.refused()
            self._complain(str(error))
            return False
        self._roster.submitted(job)
        self._keeper.loop.post(self._log_offsets.setdefault, job, 0)
        return True

    def _look(self) -> None:
        try:
            listing = _run(["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "-o", "%i %T %r"])
        except Error:
            return  # the controller is away, and jobs run on without it
        states = {}
        for job, state, reason in re.findall(r"^(\S+) (\S+) ?(.*)$", listing, re.MULTILINE):
            states[job] = state
            if job in self._roster.jobs and state == "PENDING" and _STUCK.search(reason):
                self._warn_of_stuck(job, reason)
        ended = self._roster.update(states, time.monotonic())
        self._keeper.loop.post(self._pass_on_logs, ended)
        for job, failed in ended.items():
            self._report("died", node_id(self._order["settings"]["id"], job))
            self._trouble = ""
            if failed:
                self._complain(f"job {job} ended as {states[job]}\n    {self._log_of(job)}")

    def _warn_of_stuck(self, job: str, reason: str) -> None:
        if reason not in self._stuck_for:
            self._stuck_for.add(reason)
            self._report(
                "warning", f"job {job} may never start: Slurm holds it for {reason}; check the `slurm` options"
            )

    def _hear(self, note: list[Any]) -> None:
        if note == ["stop"]:
            self._pass_on_logs()

    def _pass_on_logs(self, ended: Container[str] = ()) -> None:
        assert self._shared
        lines = []
        for job, offset in list(self._log_offsets.items()):
            with contextlib.suppress(OSError), (self._shared / f"{job}.log").open("rb") as log:
                log.seek(offset)
                lines += [f"[job {job}] ".encode() + line + b"\n" for line in log.read(_LOG_PIECE).splitlines()]
                self._log_offsets[job] = log.tell()
            if job in ended:
                del self._log_offsets[job]
        self._keeper.pass_on(b"".join(lines))

    def _log_of(self, job: str) -> str:
        assert self._shared
        tail = Tail()
        try:
            tail.add((self._shared / f"{job}.log").read_bytes())
        except OSError:
            return f"it left no log; the compute nodes must see {self._shared.parent}, which `directory` chooses"
        return str(tail) or "its log is empty, as when `setup` fails without a message"

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble and self._roster.jobs:
            self._report("warning", trouble)
        self._trouble = trouble

    def _report(self, *news: Any) -> None:
        self._keeper.loop.post(self._keeper.report, *news)


def _run(argv: list[str], given: str = "") -> str:
    # Neither the share of a job that we run in, nor the user's filters for squeue, are meant for these jobs.
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_CPUS_", "SQUEUE_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            argv,
            input=os.fsencode(given),
            capture_output=True,
            cwd=os.environ[STARTED_IN],  # a job goes through `directory` and `setup` from the same start
            env=env,
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        raise Error(
            f"cannot run {argv[0]}: {error.strerror}; name a login node in `ssh`, or set PATH in `setup`"
        ) from None
    except subprocess.TimeoutExpired:
        raise Error(f"{argv[0]} did not answer within {_COMMAND_SECONDS} s") from None
    if done.returncode:
        words = Tail()
        words.add(done.stderr)
        raise Error(f"{argv[0]} refused\n    {words}")
    return done.stdout.decode(errors="replace")


def _own_names() -> list[str]:
    """What a compute node might reach this host by: its name may stand for an outer network only."""
    with contextlib.suppress(Error):
        return [socket.gethostname(), *(name for name in _run(["hostname", "-I"]).split() if ":" not in name)]
    return [socket.gethostname()]
