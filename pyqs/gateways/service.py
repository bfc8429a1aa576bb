"""Putting the gateways on a server."""

import hashlib
import ipaddress
import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyqs import config
from pyqs.definition.runner import Runner
from pyqs.definition.server import Handler
from pyqs.errors import UsageError, kind_of
from pyqs.gateways.beanstalk import broker as beanstalk
from pyqs.gateways.beanstalk.codec import TUBE_NAME
from pyqs.gateways.beanstalk.session import BeanstalkSession
from pyqs.gateways.broker import Broker
from pyqs.gateways.gateway import Gateway
from pyqs.gateways.gearman import broker as gearman
from pyqs.gateways.gearman import named
from pyqs.gateways.gearman.session import GearmanSession
from pyqs.gateways.handlers import Handlers
from pyqs.gateways.keeper import Keeper
from pyqs.gateways.session import OpenSession
from pyqs.packing.packer import Packer
from pyqs.task import NamedTask, make_terms
from pyqs.wire.address import Address

log = logging.getLogger("pyqs")


@dataclass(frozen=True)
class Settings:
    beanstalk: Address | None
    gearman: Address | None
    max_job_size: int | None  # None is each protocol's own default
    job_retries: int
    journalled: bool
    journal_folder: Path | None
    sync_interval: float


class Service:
    """Called in the main thread. What touches a broker is passed to the loop's."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._hub, self._settings = runner, runner.hub, settings
        self._handlers = Handlers(runner.hub)
        self._tubes: beanstalk.BeanstalkBroker | None = None
        self._functions: gearman.GearmanBroker | None = None
        self._brokers: list[Broker[Any, Any]] = []
        runner.hub.loop.call(self._open_gateways)
        runner.closing.callback(self._handlers.close)
        runner.server.add_handler = self._add_handler
        if settings.gearman:
            runner.server.queue.send_named = self._send_named

    def drain(self) -> None:
        """Refuse new jobs until the next start. A signal handler may call this."""
        for broker in self._brokers:
            broker.draining = True
        self._hub.loop.post(log.warning, "draining: the gateways take no new jobs")

    def _open_gateways(self) -> None:
        hub, settings, size = self._hub, self._settings, self._settings.max_job_size
        if settings.beanstalk:
            limit = beanstalk.DEFAULT_MAX_JOB_SIZE if size is None else size
            tubes = self._tubes = beanstalk.BeanstalkBroker(hub.space, hub.loop, limit)
            self._open(tubes, settings.beanstalk, lambda peer, *_: BeanstalkSession(tubes, peer))
        if settings.gearman:
            limit = gearman.DEFAULT_MAX_JOB_SIZE if size is None else size
            functions = self._functions = gearman.GearmanBroker(hub.space, hub.loop, limit, settings.job_retries)
            self._open(functions, settings.gearman, lambda *who: GearmanSession(functions, *who))

    def _open(self, broker: Broker[Any, Any], address: Address, open_session: OpenSession) -> None:
        hub, settings = self._hub, self._settings
        gateway = Gateway(hub.loop, broker, open_session, address, hub.acl)
        hub.on_close.append(gateway.close)
        hub.keepers.append(Keeper(broker, lambda: hub.dispatcher.cpus, self._handlers.stop))
        self._brokers.append(broker)
        where = "in memory only"
        if settings.journalled:
            path = _journal_path(broker.PROTOCOL, gateway.address, settings.journal_folder)
            gateway.open_journal(path, settings.sync_interval)
            where = f"in {path} ({sum(map(len, broker.queues.values())):,} now)"
        log.warning("%s on %s; its jobs are kept %s", broker.PROTOCOL, gateway.address, where)
        if not (address.path or hub.acl or ipaddress.ip_address(_numeric(address.host)).is_loopback):
            log.warning("whoever reaches %s can read, add and delete jobs; see --acl", gateway.address)

    def _add_handler(self, name: str, function: Handler) -> None:
        label = _label(name)
        if not callable(function):
            raise UsageError(f"a handler must be a function of the job's bytes, not {kind_of(function)}")
        brokers = [each for each in self._brokers if each is not self._tubes or TUBE_NAME.fullmatch(label)]
        if not brokers:
            raise UsageError(f"{name!r} cannot name a tube: use up to 200 letters, digits and -+/;.$_()")
        Packer().pack_call(function, (), None)  # so that a mistake shows now, and not once for each job
        for broker in brokers:
            self._hub.loop.call(self._handlers.add, broker, label, function)
        self._runner.serve = True

    def _send_named(self, number: int, task: NamedTask) -> None:
        runner = self._runner
        label, priority = _label(task.name), make_terms(task.priority)[0]

        def conclude(result: bytes | None, error: Exception | None) -> None:
            runner.post(lambda: runner.conclude(number, result, error))

        self._hub.loop.post(named.submit, self._functions, label, task.data, priority, conclude)


def _label(name: object) -> bytes:
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f"a tube or a function is named by a string, and {name!r} will not do")
    return name.encode()


def _journal_path(protocol: str, address: Address, folder: Path | None) -> Path:
    if folder:
        return folder / f"{protocol}.sqlite"
    if address.path:
        name = f"unix-{hashlib.sha256(os.fsencode(os.path.realpath(address.path))).hexdigest()[:16]}"
    else:
        name = f"{_numeric(address.host)}-{address.port}"
    return config.directory("state", "journals") / f"{protocol}-{name}.sqlite"


def _numeric(host: str) -> str:
    """So that `localhost` and 127.0.0.1 have one journal."""
    return host if ":" in host else socket.gethostbyname(host)
