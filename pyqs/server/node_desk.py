"""The calls that supervisors make in their sessions: joining, leaving, and news of their workers."""

import itertools
import logging
from collections.abc import Callable
from typing import Any

from pyqs.errors import UsageError
from pyqs.server.dispatcher import Dispatcher
from pyqs.server.records import NodeRecord, WorkerRecord
from pyqs.wire.endpoint import Call, Methods
from pyqs.wire.loop import Loop
from pyqs.wire.messages import Failure, Outcome
from pyqs.wire.session import Session

log = logging.getLogger("pyqs")


class NodeDesk:
    def __init__(self, loop: Loop, methods: Methods, dispatcher: Dispatcher, welcome: dict[str, Any]) -> None:
        self._loop, self._dispatcher, self._welcome = loop, dispatcher, welcome
        self._sessions: dict[NodeRecord, Session] = {}
        self._numbers = itertools.count(1)
        self._parting_order: tuple[Any, ...] | None = None
        self.on_worker_gone: list[Callable[[WorkerRecord], object]] = []
        self.on_taken_back: list[Callable[[WorkerRecord], object]] = []
        methods.offer(self.join, self.node_died, self.rest, self.complain, self.signal_node)
        methods.offer(self.taken_back, self.salvaged, self.worker_ended)

    def send_orders(self) -> None:
        orders = self._dispatcher.orders
        for node, order in orders:
            if node in self._sessions:
                self._sessions[node].send(*order)
        orders.clear()

    def dismiss_all(self, drain: float | None) -> None:
        """End every node. Running tasks get `drain` seconds; with None, workers are not even finalized."""
        self._parting_order = ("exit", drain)
        for node in self._sessions:
            self.dismiss(node, self._parting_order)

    @property
    def are_dismissed(self) -> bool:
        return self._parting_order is not None

    def dismiss(self, node: NodeRecord, order: tuple[Any, ...]) -> None:
        node.leaving = True
        self._dispatcher.orders.append((node, order))
        self._dispatcher.reconsider()

    def join(self, call: Call, about: dict[str, Any]) -> None:
        assert call.session
        if earlier := self._dispatcher.nodes.get(about["id"]):
            self._sessions[earlier].end("joined again")
        node = call.session.user = NodeRecord(number=next(self._numbers), **about)
        self._sessions[node] = call.session
        self._dispatcher.node_joined(node)
        call.session.on_end.append(lambda what: self._leave(node, what))
        call.session.send("welcome", self._welcome)
        if self._parting_order:
            self.dismiss(node, self._parting_order)
        log.info("node %d on %s joined with %d processes", node.number, node.host, node.cpus)

    def node_died(self, call: Call | None, node_id: str) -> None:
        """Word from whoever saw it die, which spares its tasks the grace period."""
        if node := self._dispatcher.nodes.get(node_id):
            self._sessions[node].end("died")

    def rest(self, call: Call, resting: bool) -> None:
        self._node(call).resting = resting
        self._dispatcher.reconsider()

    def complain(self, call: Call, text: str) -> None:
        self._dispatcher.warnings.append(f"node {self._node(call).number}: {text}")

    def signal_node(self, call: Call, signal: str, number: int) -> None:
        node = next((node for node in self._sessions if node.number == number), None)
        if not node:
            known = ", ".join(str(node.number) for node in self._sessions) or "none"
            raise UsageError(f"there is no node {number}; the nodes are: {known}")
        if signal == "node-exit-after-task":
            self.dismiss(node, ("exit", float("inf")))
        elif signal == "node-sleep":
            node.asleep = True
            self._dispatcher.orders += [(node, ("take_back", worker)) for worker in node.workers]
        elif signal == "node-wake":
            node.asleep = node.set_aside = False
            node.strikes = 0
        else:
            raise UsageError(f"{signal!r} is not a signal for a node")
        self._dispatcher.reconsider()

    def taken_back(self, call: Call, run: int, number: int, start: int, stop: int) -> None:
        if worker := self._worker(call, run, number):
            self._dispatcher.give_back(worker, start, stop)
            for action in self.on_taken_back:
                action(worker)

    def salvaged(self, call: Call, run: int, number: int, outcomes: list[Outcome]) -> None:
        if worker := self._worker(call, run, number):
            self._dispatcher.hand_in(worker, outcomes, self._loop.now)

    def worker_ended(self, call: Call, run: int, number: int, position: int, failure: Any) -> None:
        node = self._node(call)
        node.ended_workers.add(number)
        if not (worker := node.workers.get(number)):
            return
        if failure and run == self._welcome["run"]:
            self._dispatcher.worker_failed(worker, position, Failure(*failure), self._loop.now)
        else:
            self._dispatcher.worker_lost(worker, "its worker was ended", self._loop.now)
        self._worker_gone(worker)

    def _leave(self, node: NodeRecord, what: str) -> None:
        workers = list(node.workers.values())
        del self._sessions[node]
        self._dispatcher.node_lost(node, what, self._loop.now)
        for worker in workers:
            self._worker_gone(worker)
        if node.leaving or what == "left":
            log.info("node %d on %s left", node.number, node.host)
        else:
            self._dispatcher.warnings.append(f"node {node.number} on {node.host} {what}; its tasks are queued again")

    def _worker_gone(self, worker: WorkerRecord) -> None:
        for action in self.on_worker_gone:
            action(worker)

    def _node(self, call: Call) -> NodeRecord:
        assert call.session
        node: NodeRecord = call.session.user
        return node

    def _worker(self, call: Call, run: int, number: int) -> WorkerRecord | None:
        """A worker that has outlived an earlier server speaks of that server's tasks, not ours."""
        return self._node(call).workers.get(number) if run == self._welcome["run"] else None
