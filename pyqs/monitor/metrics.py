"""A snapshot as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from pyqs.monitor.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(snapshot: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()  # not the global one, which belongs to the user's program
    registry.register(_Snapshot(snapshot))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, snapshot: dict[str, Any]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        tasks, nodes = snapshot["tasks"], snapshot["nodes"]
        yield GaugeMetricFamily("pyqs_uptime_seconds", "For how long the server has run.", snapshot["uptime"])
        yield CounterMetricFamily("pyqs_tasks_added", "Tasks that have been queued.", tasks["added"])
        yield CounterMetricFamily("pyqs_tasks_done", "Tasks that have returned a result.", tasks["done"])
        yield CounterMetricFamily("pyqs_tasks_cancelled", "Tasks that were cancelled.", tasks["cancelled"])
        # A gauge, since a task that is retried by hand no longer counts as failed.
        yield GaugeMetricFamily("pyqs_tasks_failed", "Tasks that have failed for good.", tasks["failed"])
        yield GaugeMetricFamily("pyqs_tasks_waiting", "Tasks that have not begun.", tasks["waiting"])
        yield GaugeMetricFamily("pyqs_tasks_running", "Tasks that workers are computing.", tasks["running"])
        yield GaugeMetricFamily("pyqs_cpus", "Worker processes on all nodes.", sum(node["cpus"] for node in nodes))

        by_state = GaugeMetricFamily("pyqs_nodes", "Connected nodes, by state.", labels=["state"])
        for state, count in ({"working": 0, "idle": 0} | Counter(node["state"] for node in nodes)).items():
            by_state.add_metric([state], count)
        yield by_state

        jobs = GaugeMetricFamily("pyqs_queue_jobs", "Jobs in each queue, by state.", labels=["queue", "state"])
        paused = GaugeMetricFamily("pyqs_queue_paused", "1 if the queue is paused.", labels=["queue"])
        for queue in snapshot["queues"]:
            name = printable(queue["name"])
            paused.add_metric([name], queue["paused"])
            for state in "ready", "delayed", "running", "buried":
                jobs.add_metric([name, state], queue[state])
        yield jobs
        yield paused
