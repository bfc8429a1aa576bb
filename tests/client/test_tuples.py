import os
import re

import pytest

import pyqs
from tests.support import is_alive, wait_until


@pytest.mark.parametrize(
    ("field", "matching"),
    [
        (None, [1, 2.0, "abc", b"abc", (1, "x"), [1]]),
        (object, [1, 2.0, "abc", b"abc", (1, "x"), [1]]),
        (int, [1]),
        (tuple, [(1, "x")]),
        (re.compile("b."), ["abc"]),
        (range(2, 9), [2.0]),
        ((1, "x"), [(1, "x")]),
        (1.0, [1]),
    ],
)
def test_patterns(cluster, field, matching):
    for value in 1, 2.0, "abc", b"abc", (1, "x"), [1]:
        cluster.space.write(("k", value))
    cluster.space.write(("k", 1, "longer"))
    assert cluster.space.read_all(("k", field)) == [("k", value) for value in matching]


def test_a_pattern_that_can_match_nothing_is_refused(cluster):
    with pytest.raises(pyqs.Error, match="only None matches"):
        cluster.space.read_all(("k", [1]))


def test_a_very_long_field_must_be_wrapped(cluster):
    long = bytes(65 * 1024 * 1024)
    with pytest.raises(pyqs.Error, match="put it in a list"):
        cluster.space.write(("k", long))
    cluster.space.write(("k", [long]))
    assert cluster.space.take(("k", None)) == ("k", [long])


def test_take_removes_the_oldest_and_read_leaves_it(cluster):
    space = cluster.space
    for number in 1, 2:
        space.write(("n", number))
    assert [space.read(("n", None)), space.take(("n", None)), space.take((str, int))] == [("n", 1), ("n", 1), ("n", 2)]
    with pytest.raises(TimeoutError):
        space.take(("n", None), timeout=0.01)
    space.write(("n", 3))
    assert space.take(("n", None), timeout=0) == ("n", 3)


def test_patterns_never_see_tasks(cluster):
    cluster.options(group="nobody").submit(print)
    assert [cluster.space.read_all((None,) * length) for length in range(12)] == [[]] * 12


def test_notifications_and_expiry(cluster):
    space = cluster.space
    with space.notify("all", ("n", int)) as events:
        space.write(("n", 1))
        space.write(("other", 1))
        space.take(("n", 1))
        space.write(("n", 2), ttl=0.01)
        assert [events.get(30) for _ in range(4)] == [
            ("write", ("n", 1)),
            ("take", ("n", 1)),
            ("write", ("n", 2)),
            ("delete", ("n", 2)),
        ]
    assert list(events) == []


def test_tasks_take_each_tuple_once(cluster):
    def drain():
        space = pyqs.current().space
        return list(iter(lambda: space.take(("job", None))[1], "stop"))

    takers = [cluster.submit(drain) for _ in range(2)]
    for value in [*range(300), "stop", "stop"]:
        cluster.space.write(("job", value))
    assert sorted(takers[0].result(60) + takers[1].result(60)) == list(range(300))


def test_a_taker_that_is_gone_swallows_nothing(cluster):
    def wait_for_ever():
        pyqs.current().space.write(("waiting", os.getpid()))
        pyqs.current().space.take(("prize",))

    taker = cluster.submit(wait_for_ever)
    _, worker = cluster.space.take(("waiting", None), timeout=30)
    cluster.cancel(taker)
    cluster.space.write(("prize",))  # before it has died
    wait_until(lambda: not is_alive(worker))
    assert cluster.space.take(("prize",), timeout=30) == ("prize",)


def test_objects_of_a_scripts_class_pass_through_the_space(script):
    program = script("""
        import dataclasses, pyqs

        @dataclasses.dataclass
        class Point:
            x: int

        def move():
            _, point = pyqs.current().space.take(("in", None))
            point.x += 1
            pyqs.current().space.write(("out", point))

        with pyqs.Cluster(1) as cluster:
            cluster.space.write(("in", Point(1)))
            cluster.submit(move).result()
            print(cluster.space.take(("out", None))[1] == Point(2))
    """)
    assert program.succeed() == "True\n"
