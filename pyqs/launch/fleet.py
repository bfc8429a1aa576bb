"""All the nodes that one run has started."""

import logging
import threading
from collections.abc import Callable

from pyqs.errors import ClusterBroken, Error
from pyqs.launch.description import Node
from pyqs.launch.launcher import Launcher, Target
from pyqs.launch.local import LocalLauncher

log = logging.getLogger("pyqs")

_STOP_SECONDS, _KILL_SECONDS = 2.5, 1


class Fleet:
    """Starts nodes side by side. A bad one is named with its reason and holds up no other."""

    def __init__(self, target: Target, on_all_lost: Callable[[ClusterBroken], None]) -> None:
        self._target, self._on_all_lost = target, on_all_lost
        self._changed = threading.Condition()
        self._running: set[Launcher] = set()
        self._failures: list[str] = []
        self._any_up = self._stopping = False

    def add(self, *nodes: Node) -> None:
        with self._changed:
            for node in nodes:
                launcher = self._launcher(node)
                self._running.add(launcher)
                threading.Thread(target=self._keep, args=[launcher], name="pyqs-launch", daemon=True).start()

    def wait_for_first(self) -> None:
        """Return when one node is up, and raise if none can be."""
        with self._changed:
            self._changed.wait_for(lambda: self._any_up or not self._running)
            if self._failures and not self._any_up:
                raise self._all_lost()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            running = list(self._running)
        for launcher in running:
            launcher.stop()
        # No timer thread does the killing: this may run at exit, when Python 3.12 starts none.
        with self._changed:
            self._changed.wait_for(lambda: not self._running, _STOP_SECONDS)
            for launcher in self._running:
                launcher.kill()
            self._changed.wait_for(lambda: not self._running, _KILL_SECONDS)

    def _launcher(self, node: Node) -> Launcher:
        if node.is_local:
            return LocalLauncher(node, self._target)
        from pyqs.launch.remote import RemoteLauncher

        return RemoteLauncher(node, self._target)

    def _keep(self, launcher: Launcher) -> None:
        failure = None
        try:
            launcher.run(self._on_up)
        except Error as error:
            failure = f"{launcher.name}: {error}"
        except Exception as error:  # whoever waits for this node must still hear that it is gone
            log.exception("internal error; please report it")
            failure = f"{launcher.name}: {error!r}"
        with self._changed:
            self._running.remove(launcher)
            self._changed.notify_all()
            if self._stopping:
                return
            if failure:
                self._failures.append(failure)
            last = not self._running
        if failure and not last:
            log.warning("%s", failure)
        if last and self._any_up:
            self._on_all_lost(self._all_lost())

    def _on_up(self) -> None:
        with self._changed:
            self._any_up = True
            self._changed.notify_all()

    def _all_lost(self) -> ClusterBroken:
        return ClusterBroken("\n  ".join(["no node is left to run tasks", *self._failures]))
