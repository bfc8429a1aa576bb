"""Putting the monitor on a hub."""

import contextlib
import sys
from collections.abc import Callable

from pyqs.errors import Refused
from pyqs.monitor import registry
from pyqs.monitor.desk import MonitorDesk
from pyqs.server.hub import Hub
from pyqs.wire.address import LOOPBACK
from pyqs.wire.endpoint import Call

_ON_THIS_HOST = {"0.0.0.0": LOOPBACK, "::": "::1"}


def watch(
    hub: Hub, kind: registry.Kind, dashboard: bool | int | None, more_to_come: Callable[[], bool] = lambda: False
) -> MonitorDesk:
    """Offer status and control, and keep a record of the server, until the hub closes.

    `dashboard` is a port, or True for a free one.
    """
    desk = hub.loop.call(MonitorDesk, hub, more_to_come)
    closing = contextlib.ExitStack()
    hub.on_close.append(closing.close)
    if dashboard is not None and dashboard is not False:
        from pyqs.monitor.dashboard import Dashboard

        page = Dashboard(hub.loop, 0 if dashboard is True else dashboard, desk.snapshot)
        closing.callback(page.close)
        desk.dashboard_url = page.url
    address = hub.address._replace(host=_ON_THIS_HOST.get(hub.address.host, hub.address.host))
    closing.enter_context(registry.recorded(kind, address.uri, hub.key))
    return desk


def watch_cluster(hub: Hub, dashboard: bool | int) -> str | None:
    """Returns the dashboard's link, if there is one."""
    hub.methods.update(exit_server=_not_for_a_cluster, send_data=_not_for_a_cluster)
    if url := watch(hub, "cluster", dashboard).dashboard_url:
        print(f"pyqs: the dashboard is at {url}", file=sys.stderr)
    return url


def _not_for_a_cluster(call: Call, *_: object) -> None:
    raise Refused("this is a script's Cluster, which has no hooks and ends with its script; `cancel` ends its tasks")
