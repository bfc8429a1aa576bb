"""A node's supervisor. It runs no user code, so it can always answer for its workers and replace them."""

import contextlib
import importlib.util
import itertools
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from pyqs.errors import Error, Refused, Unreachable
from pyqs.files.disk import Disk
from pyqs.node import board as at
from pyqs.node import forker, life, resources, worker
from pyqs.node.forwarding import Forwarder
from pyqs.node.settings import NodeSettings
from pyqs.node.signals import describe_exit
from pyqs.node.ward import Ward
from pyqs.wire.address import Address
from pyqs.wire.channel import Channel
from pyqs.wire.loop import READ, Loop
from pyqs.wire.remote_link import RemoteLink
from pyqs.wire.session import Notice

log = logging.getLogger("pyqs")

_TICK = 0.02
_FAILED_STARTS = 3
_FAREWELL_SECONDS = 2


class Supervisor:
    def __init__(self, settings: NodeSettings, scratch: str) -> None:
        self._settings, self._scratch = settings, scratch
        self._address = Address.parse(settings.uri)
        self._inherited = forker.open_fds()
        self._forker = self._new_forker()
        self._loop = Loop()
        self._wards: dict[int, Ward] = {}
        self._numbers = itertools.count(1)
        self._wanted = 0
        self._grace = 0.0
        self._ticking = False
        self._calm_ticks = 0
        self._failed_starts = 0
        self._exit_by: float | None = None
        self._status: int | None = None
        self._output = Forwarder(self._loop, lambda records: self._tell("output", settings.host, records))
        self._ear, self._bell = os.pipe()
        self._resting = False

    def run(self) -> int:
        loop = self._loop
        loop.watch(self._forker.fd, READ, self._hear_forker)
        loop.watch(self._ear, READ, self._hear_bell)
        if self._settings.lifeline:
            loop.watch(0, READ, self._lifeline_cut)
        os.set_blocking(self._bell, False)
        signal.set_wakeup_fd(self._bell, warn_on_full_buffer=False)  # a signal may land on another thread
        for number, status in (signal.SIGTERM, 0), (signal.SIGHUP, 0), (signal.SIGINT, 130):
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, partial(self._on_signal, status))
        self._join()
        if self._settings.loadavg is not None:
            self._watch_load(resources.LoadWatch(self._settings.loadavg))
        loop.run()
        signal.set_wakeup_fd(-1)
        return self._status or 0

    # The server

    def _join(self) -> None:
        settings = self._settings
        link = self._link = RemoteLink(self._address, settings.key, settings.patience, self._on_trouble)
        link.on_notice = lambda notice, _: self._loop.post(self._obey, notice)
        about = {
            "id": settings.id,
            "host": settings.host,
            "cpus": settings.processes,
            "groups": settings.groups,
        }
        link.tell("join", about | {"gpus": resources.gpu_ids(settings.gpus), "pid": os.getpid()})
        link.tell("rest", self._resting)

        def dial() -> None:
            try:
                link.open(wait=True)
            except Error as error:
                self._loop.post(self._give_up, error)

        threading.Thread(target=dial, daemon=True).start()

    def _on_trouble(self, error: Unreachable) -> None:
        if not self._settings.lifeline and self._exit_by is None:
            log.warning("%s; trying for up to %g s", error, self._settings.patience)

    def _obey(self, notice: Notice) -> None:
        if self._status is not None:
            return
        match notice:
            case "welcome", welcome:
                log.info("joined the server at %s", self._address)
                self._grace = welcome["grace"]
                self._report_missing(welcome.get("needs_modules", ()))
                self._keep_workers(self._settings.processes or 1)
            case "keep_workers", count:
                self._keep_workers(count)
            case "take_back", number if number in self._wards:
                self._wards[number].take_back()
            case "cancel", number, start, stop if number in self._wards:
                self._wards[number].cancel(start, stop)
                self._wake()
            case "exit", None:
                self._finish(0)
            case "exit", drain:
                self._exit_by = self._loop.now + drain
                for ward in self._wards.values():
                    ward.take_back()
                self._wake()
            case "quit", reason:
                self._give_up(Error(reason))
            case "lost", Refused() if self._exit_by is None:
                log.warning("%s; joining again", notice[1])
                self._join()
            case "lost", error:
                self._give_up(error)

    def _report_missing(self, modules: list[str]) -> None:
        for name in modules:
            if not importlib.util.find_spec(name):
                text = f"{self._settings.host} lacks {name}, which this run needs; install it in {sys.executable}"
                log.warning("%s", text)
                self._tell("complain", text)

    def _tell(self, method: str, *args: Any) -> None:
        self._link.tell(method, *args)

    def _watch_load(self, watch: resources.LoadWatch) -> None:
        busy_workers = sum(ward.cells[at.PHASE] != at.IDLE for ward in self._wards.values())
        if watch.is_busy(os.getloadavg()[0], busy_workers) != self._resting:
            self._resting = not self._resting
            log.info("resting while the machine is busy" if self._resting else "working again")
            self._tell("rest", self._resting)
        self._loop.call_later(watch.PERIOD, lambda: self._watch_load(watch))

    # The workers

    def _new_forker(self) -> forker.Forker:
        return forker.Forker(partial(life.live, self._settings, self._scratch), self._orphaned, self._inherited)

    def _keep_workers(self, count: int) -> None:
        self._wanted = count
        while len(self._wards) < count and self._exit_by is None and self._status is None:
            number = next(self._numbers)
            ward = self._wards[number] = Ward(number, self._tell, lambda number: self._forker.kill(number))
            ward.spawn(self._forker.spawn, self._bell)
            self._output.watch(ward.taps)
            self._wake()

    def _hear_forker(self, _events: int) -> None:
        if self._status is not None:
            return
        if not (news := self._forker.news()):
            self._loop.watch(self._forker.fd, 0)
            self._forker.close()
            self._forker = self._new_forker()
            self._loop.watch(self._forker.fd, READ, self._hear_forker)
            for ward in list(self._wards.values()):
                self._bury(ward, None)
        elif news[0] == forker.ENDED:
            self._bury(self._wards[news[1]], news[2])
        else:
            self._wards[news[1]].stopped_for = 0 if news[0] == forker.STOPPED else None
        self._keep_workers(self._wanted)
        self._wake()

    def _bury(self, ward: Ward, status: int | None) -> None:
        del self._wards[ward.number]
        self._output.finish(ward.taps)
        ward.ended(status)
        Disk().remove_if_possible(worker.scratch_of(self._scratch, ward.number))
        phase = ward.cells[at.PHASE]
        if status == life.CANNOT_LOAD and (complaint := life.complaint_of(self._scratch, ward.number)).exists():
            log.error("%s", complaint.read_text())
            self._finish(2)
        elif status is not None and phase in (at.LOADING, at.INITIALIZING) and not ward.was_killed:
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS * self._wanted:
                reason = f"each worker {describe_exit(status)} during its initialization"
                self._tell("cannot_initialize", reason)
                self._give_up(Error(reason))
        elif ward.cells[at.RECEIVED]:
            self._failed_starts = 0
        if self._exit_by is not None and not self._wards:
            self._finish(0)

    def _hear_bell(self, _events: int) -> None:
        os.read(self._ear, 4096)
        self._wake()

    def _wake(self) -> None:
        self._calm_ticks = 0
        if not self._ticking:
            self._ticking = True
            self._loop.call_later(_TICK, partial(self._tick, self._loop.now))

    def _tick(self, last: float) -> None:
        """Look at every worker. When none has done anything for a while, sleep until one rings the bell."""
        now = self._loop.now
        elapsed = min(now - last, 10 * _TICK)  # time for which the whole node was stopped is nobody's
        active = [ward.look(elapsed, self._grace) for ward in self._wards.values()]
        self._calm_ticks = 0 if any(active) else self._calm_ticks + 1
        for ward in self._wards.values():
            ward.cells[at.UNWATCHED] = self._calm_ticks > 0
            if self._exit_by is not None and now > self._exit_by and ward.cells[at.PHASE] != at.FINALIZING:
                ward.kill()
        if self._exit_by is not None and not self._wards:
            self._finish(0)
        self._ticking = self._calm_ticks < 3 or self._exit_by is not None
        if self._ticking:
            self._loop.call_later(_TICK, partial(self._tick, now))

    # The end

    def _on_signal(self, status: int, *_: object) -> None:
        self._loop.post(self._finish, status)

    def _lifeline_cut(self, _events: int) -> None:
        self._loop.watch(0, 0)
        owner_is_dead = not os.read(0, 1)
        self._finish(0, [self._scratch, *self._settings.leftovers] if owner_is_dead else ())

    def _give_up(self, error: Error) -> None:
        if self._status is None:
            log.error("%s", error)
            self._finish(1)

    def _finish(self, status: int, leftovers: Iterable[str] = ()) -> None:
        if self._status is None:
            self._status = status
            self._loop.watch(self._forker.fd, 0)
            self._forker.close()
            for ward in self._wards.values():
                self._output.finish(ward.taps)
                ward.ended(None)
            self._wards.clear()
            for folder in leftovers:  # before the goodbye, which waits in vain if it leads through a dead owner
                Disk().remove_if_possible(folder)
            self._link.close()
            self._loop.stop()

    def _orphaned(self) -> None:
        """Runs in the forker, once the supervisor has been killed and the workers have been ended."""
        Disk().remove_if_possible(self._scratch)
        with (
            contextlib.suppress(Error),
            Channel(self._address, self._settings.key, _FAREWELL_SECONDS) as channel,
        ):
            channel.call("node_died", self._settings.id)
