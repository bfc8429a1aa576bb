"""Beanstalk's three reports. Clients read them in this order and under these names."""

import dataclasses
import os
import resource

import pyqs
from pyqs.gateways.beanstalk.broker import BeanstalkBroker
from pyqs.gateways.beanstalk.codec import quoted, text
from pyqs.gateways.beanstalk.tubes import History, Tube, TubeJob
from pyqs.space.queue import LEASED

_COUNTED_COMMANDS = (
    *("put", "peek", "peek-ready", "peek-delayed", "peek-buried", "reserve", "reserve-with-timeout"),
    *("delete", "release", "use", "watch", "ignore", "bury", "kick", "touch", "stats", "stats-job"),
    *("stats-tube", "list-tubes", "list-tube-used", "list-tubes-watched", "pause-tube"),
)
_CONNECTION_COUNTS = (
    *("current-connections", "current-producers", "current-workers", "current-waiting"),
    "total-connections",
)
_BEANSTALKD_LOG_FILE_SIZE = 10485760


def of_job(broker: BeanstalkBroker, job: TubeJob) -> dict[str, object]:
    now = broker.clock.now
    return {
        "id": job.id,
        "tube": text(job.queue.label.decode()),
        "state": "reserved" if job.state is LEASED else job.state.value,
        "pri": job.rank[0],
        "age": max(0, int(now - job.created)),
        "delay": job.delay,
        "ttr": job.ttr,
        "time-left": _seconds_left(job.due, now),
        "file": int(broker.journalled),
        **dataclasses.asdict(job.past or History()),
    }


def of_tube(broker: BeanstalkBroker, tube: Tube) -> dict[str, object]:
    return {
        "name": text(tube.label.decode()),
        **_current_jobs([tube]),
        "total-jobs": tube.total_jobs,
        "current-using": tube.users,
        "current-watching": tube.watchers,
        "current-waiting": len(tube.waiting),
        "cmd-delete": tube.deletes,
        "cmd-pause-tube": tube.pauses,
        "pause": tube.pause_seconds,
        "pause-time-left": _seconds_left(tube.pause_ends if tube.pause_timer else None, broker.clock.now),
    }


def of_server(broker: BeanstalkBroker) -> dict[str, object]:
    counts, usage, system = broker.counts, resource.getrusage(resource.RUSAGE_SELF), os.uname()
    return {
        **_current_jobs(broker.roster.tubes),
        **{f"cmd-{name}": counts[name] for name in _COUNTED_COMMANDS},
        "job-timeouts": counts["job-timeouts"],
        "total-jobs": counts["total-jobs"],
        "max-job-size": broker.max_job_size,
        "current-tubes": len(broker.queues),
        **{name: counts[name] for name in _CONNECTION_COUNTS},
        "pid": os.getpid(),
        "version": quoted(f"1.13+pyqs.{pyqs.__version__}"),
        "rusage-utime": f"{usage.ru_utime:.6f}",
        "rusage-stime": f"{usage.ru_stime:.6f}",
        "uptime": int(broker.clock.now - broker.started),
        # The journal is one file that never migrates a record.
        "binlog-oldest-index": int(broker.journalled),
        "binlog-current-index": int(broker.journalled),
        "binlog-records-migrated": 0,
        "binlog-records-written": broker.records_written,
        "binlog-max-size": _BEANSTALKD_LOG_FILE_SIZE,
        "draining": "true" if broker.draining else "false",
        "id": text(broker.instance),
        "hostname": text(system.nodename),
        "os": text(system.version),
        "platform": text(system.machine),
    }


def _current_jobs(tubes: list[Tube]) -> dict[str, int]:
    return {
        "current-jobs-urgent": sum(tube.urgent for tube in tubes),
        "current-jobs-ready": sum(len(tube.ready) for tube in tubes),
        "current-jobs-reserved": sum(tube.leased for tube in tubes),
        "current-jobs-delayed": sum(len(tube.delayed) for tube in tubes),
        "current-jobs-buried": sum(len(tube.buried) for tube in tubes),
    }


def _seconds_left(due: float | None, now: float) -> int:
    # The clock is read once a turn. By the time of the reply, a delay of 5 set in this turn has 4 left.
    return 0 if due is None else max(0, int(due - now - 1e-6))
