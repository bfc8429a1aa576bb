"""Putting the monitor on a hub."""

from pyqs.server.hub import Hub


def watch_cluster(hub: Hub, dashboard: bool | int) -> str | None:
    """Returns the dashboard's link, if there is one."""
    return None
