"""The rules alone, with no thread and no socket: races are sequences of events."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pyqs.server.dispatcher import Dispatcher
from pyqs.server.records import NodeRecord, Owner, WorkerRecord
from pyqs.space.queue import LEASED
from pyqs.space.space import Space
from pyqs.task import make_terms
from pyqs.wire.messages import SINGLE, Failure

RAISED = ("raised", "ValueError", "bad")
CRASHED = Failure("crashed", "WorkerCrashed", "crashed")


class Core:
    def __init__(self):
        self.space = Space()
        self.dispatcher = Dispatcher(self.space)
        self.ledger = self.dispatcher.ledger
        self.owner = Owner(0)
        self.next_number = 1

    def add(self, count=1, owner=None, number=None, **terms):
        number = number or self.next_number
        self.next_number = max(self.next_number, number + count)
        submission = (number, count, 0 if count > 1 else SINGLE, b"call", (), make_terms(**terms), None, None)
        self.ledger.add(owner or self.owner, [submission], 0)
        return number

    def join(self, name, cpus=1, **about):
        node = NodeRecord(name, len(self.dispatcher.nodes), name, cpus, **about)
        self.dispatcher.node_joined(node)
        node.workers.update({number: WorkerRecord(node, number) for number in range(cpus)})
        return list(node.workers.values())

    def take(self, worker, want=1):
        return [entry.id for entry in self.dispatcher.top_up(worker, want, 0)]

    def finish(self, worker, failure=None, now=0):
        outcomes = [(entry.id, entry.count, b"", (), failure) for entry in worker.held.values()]
        self.dispatcher.report(worker, outcomes, worker.received, worker.received, now)


def test_higher_priority_goes_first_and_equal_ones_keep_their_order():
    core = Core()
    (worker,) = core.join("a", groups=["g"])
    low, grouped, plain, high = core.add(priority=-1), core.add(group="g"), core.add(), core.add(priority=2.5)
    assert core.take(worker, 9) == [high, grouped, plain, low]


def test_a_late_result_wins_once_and_stops_the_second_attempt():
    core = Core()
    (first,), (second,) = core.join("a"), core.join("b")
    task = core.add()
    core.take(first)
    core.dispatcher.node_lost(first.node, "was silent", 30)
    core.take(second)
    core.dispatcher.hand_in(first, [(task, 1, b"late", (), None)], 31)
    core.dispatcher.hand_in(second, [(task, 1, b"later", (), None)], 32)
    assert [ended.data for ended in core.ledger.ended] == [b"late"]
    assert core.dispatcher.orders == [(second.node, ("cancel", 0, 0, 1))]


def test_a_lost_reply_puts_its_tasks_back():
    core = Core()
    (worker,) = core.join("a")
    task = core.add()
    core.take(worker)
    core.dispatcher.report(worker, [], 0, 0, 1)
    assert core.take(worker) == [task]


def test_a_crash_blames_one_task_of_a_run_three_times():
    core = Core()
    node = core.join("a")[0].node
    core.add(10)
    for number in range(1, 4):
        worker = node.workers[number] = WorkerRecord(node, number)
        core.take(worker, 10)
        core.dispatcher.worker_failed(worker, 4, CRASHED, 0)
    assert [(ended.entry.id, ended.entry.count) for ended in core.ledger.ended] == [(5, 1)]
    assert sum(entry.count for entry in core.ledger.tasks.values()) == 9


def test_a_retry_backs_off_and_prefers_another_node():
    core = Core()
    (first,), (second,) = core.join("a"), core.join("b")
    task = core.add(retries=1)
    core.take(first)
    core.finish(first, RAISED, now=10)
    assert core.take(second) == []
    core.space.advance(11)
    assert (core.take(first), core.take(second)) == ([], [task])


def run_flaky_tasks(fails):
    core = Core()
    workers = core.join("a") + core.join("b")
    for _ in range(30):
        core.add(retries=2)
    for now in range(200):
        core.space.advance(now)
        for worker in workers:
            if core.take(worker):
                (entry,) = worker.held.values()
                core.finish(worker, RAISED if fails(worker.node.id, entry.troubles.attempt) else None, now)
    assert not core.ledger.tasks
    return [worker.node.set_aside for worker in workers]


def test_only_a_node_that_fails_what_others_manage_is_set_aside():
    assert run_flaky_tasks(lambda node, attempt: node == "a") == [True, False]
    assert run_flaky_tasks(lambda node, attempt: True) == [False, False]
    assert run_flaky_tasks(lambda node, attempt: attempt == 1) == [False, False]


def test_narrow_tasks_do_not_overtake_a_wide_one():
    core = Core()
    one, two = core.join("a", cpus=2)
    core.add()
    core.take(one)
    wide, _ = core.add(cpus=2), core.add()
    assert core.take(two) == []
    core.finish(one)
    assert (core.take(two), core.take(one)) == ([wide], [])


def test_a_task_that_waits_for_a_gpu_holds_up_none_that_needs_only_a_cpu():
    core = Core()
    one, two = core.join("a", cpus=2, gpus=["7"])
    core.add(gpus=1), core.add(gpus=1)
    plain = core.add()
    core.take(one)
    assert core.take(two) == [plain]


def test_owners_share_the_workers_at_equal_priority():
    core = Core()
    workers, other = core.join("a", cpus=4), Owner(1)
    for owner in core.owner, other:
        for _ in range(50):
            core.add(owner=owner)
    for worker in workers:
        core.take(worker)
    assert Counter(worker.claim.owner for worker in workers) == {core.owner: 2, other: 2}


class Faults(RuleBasedStateMachine):
    """Workers that take, compute, report, lose replies, crash and come back from the dead, in any order."""

    def __init__(self):
        super().__init__()
        self.core = Core()
        self.now = 0
        self.unfinished = {}  # id to terms
        self.outcomes = Counter()
        self.minds = {}  # what each worker believes: (position, id) in hand, outcomes to send, and its count
        self.names = iter(range(10**6))

    def live(self):
        return [worker for node in self.core.dispatcher.nodes.values() for worker in node.workers.values()]

    @rule(
        count=st.sampled_from([1, 1, 7]), retries=st.integers(0, 1), cpus=st.integers(1, 2), priority=st.integers(0, 1)
    )
    def submit(self, count, **terms):
        first = self.core.add(count, **terms)
        self.unfinished.update(dict.fromkeys(range(first, first + count), terms))

    @precondition(lambda self: len(self.live()) < 5)
    @rule()
    def join(self):
        for worker in self.core.join(str(next(self.names)), cpus=2):
            self.minds[worker] = {"hand": [], "done": [], "received": 0}

    @precondition(live)
    @rule(data=st.data(), want=st.integers(1, 5), reply_is_lost=st.booleans())
    def exchange(self, want, reply_is_lost, data=None, worker=None):
        worker = worker or data.draw(st.sampled_from(self.live()))
        mind = self.minds[worker]
        floor = mind["hand"][0][0] if mind["hand"] else mind["received"]
        self.core.dispatcher.report(worker, mind["done"], floor, mind["received"], self.now)
        batch = self.core.dispatcher.top_up(worker, want, self.now)
        if not reply_is_lost:
            ids = [entry.id + index for entry in batch for index in range(entry.count)]
            mind["hand"] += enumerate(ids, mind["received"])
            mind["received"] += len(ids)
            mind["done"] = []

    @precondition(lambda self: self.minds)
    @rule(data=st.data(), raises=st.booleans())
    def compute(self, raises, data=None, worker=None):
        mind = self.minds[worker or data.draw(st.sampled_from(list(self.minds)))]
        if mind["hand"]:
            _, task = mind["hand"].pop(0)
            mind["done"].append((task, 1, str(task).encode(), (), RAISED if raises else None))

    @precondition(live)
    @rule(data=st.data())
    def take_back(self, data):
        worker = data.draw(st.sampled_from(self.live()))
        if hand := self.minds[worker]["hand"]:
            self.core.dispatcher.give_back(worker, hand[0][0] + 1, self.minds[worker]["received"])
            del hand[1:]

    @precondition(live)
    @rule(data=st.data())
    def crash(self, data):
        worker = data.draw(st.sampled_from(self.live()))
        mind = self.minds.pop(worker)
        self.core.dispatcher.worker_failed(worker, mind["hand"][0][0] if mind["hand"] else -1, CRASHED, self.now)
        heir = worker.node.workers[worker.number] = WorkerRecord(worker.node, worker.number)
        self.minds[heir] = {"hand": [], "done": [], "received": 0}

    @precondition(live)
    @rule(data=st.data())
    def lose_node(self, data):
        self.core.dispatcher.node_lost(data.draw(st.sampled_from(self.live())).node, "was silent", self.now)

    @precondition(lambda self: self.minds)
    @rule(data=st.data())
    def hear_from_anybody(self, data):
        worker = data.draw(st.sampled_from(list(self.minds)))
        self.core.dispatcher.hand_in(worker, [done for done in self.minds[worker]["done"] if not done[4]], self.now)

    @precondition(lambda self: self.core.ledger.tasks)
    @rule(data=st.data())
    def cancel(self, data):
        self.core.dispatcher.cancel(data.draw(st.sampled_from(list(self.core.ledger.tasks.values()))))

    @rule()
    def restart(self):
        """A resumed server is given again whatever had no outcome, and knows none of the old workers."""
        next_number, self.core, self.minds = self.core.next_number, Core(), {}
        self.core.next_number = next_number
        for task, terms in self.unfinished.items():
            self.core.add(number=task, **terms)

    @rule()
    def wait(self):
        self.now += 100
        self.core.space.advance(self.now)

    @invariant()
    def each_task_is_in_one_place(self):
        ledger = self.core.ledger
        while ledger.ended:
            entry, data, _, failure, _ = ledger.ended.pop()
            assert failure or data == str(entry.id).encode()
            for task in range(entry.id, entry.id + entry.count):
                self.outcomes[task] += 1
                del self.unfinished[task]
        waiting = [entry.id + index for entry in ledger.tasks.values() for index in range(entry.count)]
        assert sorted(waiting) == sorted(self.unfinished)
        leased = {entry.id for entry in ledger.tasks.values() if entry.state is LEASED}
        assert leased == {task for worker in self.live() for task in worker.held}

    @invariant()
    def no_node_is_oversubscribed(self):
        for node in self.core.dispatcher.nodes.values():
            assert node.used_cpus == sum(worker.claim.cpus for worker in node.workers.values() if worker.claim) <= 2

    def teardown(self):
        """Once the faults stop, everything ends."""
        self.join()
        for _ in range(3 * len(self.unfinished) + 20):
            self.wait()
            for worker in self.live():
                while self.minds[worker]["hand"]:
                    self.compute(False, worker=worker)
                self.exchange(5, False, worker=worker)
        self.each_task_is_in_one_place()
        assert self.outcomes == Counter(range(1, self.core.next_number))


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=150, stateful_step_count=60)
