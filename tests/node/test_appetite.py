import time

from pyqs.node.appetite import Appetite


def test_waiting_for_tasks_does_not_make_them_look_longer(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    appetite = Appetite()
    for _ in range(10):  # one task of 10 ms for each round trip of 40 ms
        appetite.start_work()
        now += 0.01
        appetite.stop_work()
        now += 0.04
        appetite.ran(1)
        appetite.waited(0.04)
    monkeypatch.undo()
    assert appetite.when_busy(unstarted=0) == 8
