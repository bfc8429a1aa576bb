"""What a task sees of the script that submitted it. The scripts make the assertions."""

import pytest


def test_a_task_sees_what_was_submitted_and_shares_no_argument(run):
    run("""
        SCALE, TABLE = 1, {"a": 1}
        class Settings:
            level = 1
        def look(items, extra=[]):
            items.append(0)
            return SCALE, TABLE["a"], Settings.level, len(items), len(extra)

        with Cluster() as cluster:
            items, futures = [], []
            submit = lambda: futures.append(cluster.submit(look, items))
            submit(); submit()
            SCALE = 2; submit()
            TABLE["a"] = 2; submit()
            Settings.level = 2; submit()
            items.append(0); submit()
            look.__defaults__[0].append(0); submit()
            assert [sum(future.result()) for future in futures] == [4, 4, 5, 6, 7, 8, 9]
            assert list(cluster.map(lambda items: items.append(0) or len(items), [items] * 5)) == [2] * 5

            total = lambda: sum([1, 2])
            def sum(_): return 0
            assert cluster.submit(total).result() == 0
            del sum
            assert cluster.submit(total).result() == 3
    """)


def test_globals_are_the_workers_state_and_an_initializer_may_set_them(run):
    run("""
        MODEL, CALLS, POOL = None, [], {}
        ALIAS, HOLDER = POOL, {"pool": POOL}
        class Loaded:
            weights = None
            def get(self): return self.weights
        def initialize(value):
            global MODEL, MADE_HERE
            MODEL = MADE_HERE = Loaded.weights = ALIAS["x"] = value
        def task(number):
            CALLS.append(number)
            return MODEL, MADE_HERE, HOLDER["pool"].get("x"), len(CALLS)

        with Cluster(initializer=initialize, initargs=[7]) as cluster:
            for number in 1, 2, 3:
                assert cluster.submit(task, number).result() == (7, 7, 7, number)
                assert cluster.submit(lambda: (POOL, ALIAS is POOL, number)).result() == ({"x": 7}, True, number)
                assert cluster.submit(Loaded().get).result() == 7
        assert (MODEL, CALLS, POOL, Loaded.weights) == (None, [], {}, None)
    """)


def test_classes_come_back_as_themselves_and_are_left_as_they_were(run):
    run("""
        import abc, collections, dataclasses, enum, typing

        class Colour(enum.Enum):
            RED, BLUE = 1, 2
            def other(self): return Colour(3 - self.value)
        class Mode(enum.IntFlag):
            READ, WRITE = 1, 2
        DEFAULT = Colour.RED
        @dataclasses.dataclass(frozen=True, slots=True)
        class Point:
            x: int
            colour: Colour = DEFAULT
            tags: tuple = dataclasses.field(default_factory=tuple)
        Pair = collections.namedtuple("Pair", "a b")
        class Typed(typing.NamedTuple):
            a: int = 1
        class Shape(abc.ABC):
            made = 0
            @abc.abstractmethod
            def area(self): ...
        class Square(Shape):
            class Corner: ...
            def __init__(self):
                super().__init__()
                Shape.made += 1
            def area(self): return SIDE ** 2
            @functools.cached_property
            def twice(self): return 2 * self.area()
        class Trouble(Exception): ...
        SIDE = 3

        def task(point):
            assert isinstance(point, Point) and point.colour is DEFAULT and Shape.__abstractmethods__ == {"area"}
            moved = dataclasses.replace(point, colour=point.colour.other())
            return moved, dataclasses.asdict(point), Pair(Mode(3), Typed()), Square(), Square.Corner(), Square().twice
        def fail(): raise Trouble

        classes = Colour, Point, Pair, Shape, Square
        look = lambda: [{k: v for k, v in vars(cls).items() if k != "__slotnames__"} for cls in classes]
        before = look()
        with Cluster() as cluster:
            moved, plain, pair, square, corner, twice = cluster.submit(task, Point(1)).result()
            assert type(cluster.submit(fail).exception()) is Trouble
        assert (moved, plain, twice) == (Point(1, Colour.BLUE), {"x": 1, "colour": Colour.RED, "tags": ()}, 18)
        assert [*map(type, (pair, *pair, square, corner))] == [Pair, Mode, Typed, Square, Square.Corner]
        SIDE = 4
        assert look() == before and square.area() == 16
    """)


def test_functions_of_every_kind(run):
    run("""
        import contextlib

        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args): return 2 * function(*args)
            return wrapper
        @doubled
        def decorated(x): return x + OFFSET
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        @contextlib.contextmanager
        def managed(): yield OFFSET
        def within():
            with managed() as value: return value
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        def counter():
            def down(n): return n and 1 + down(n - 1)
            return down
        OFFSET, closure, bound = 1, counter(), functools.partial(decorated, 5)

        with Cluster() as cluster:
            call = lambda *args: cluster.submit(*args).result()
            assert (call(decorated, 1), call(bound), call(within), call(even, 9)) == (4, 12, 1, False)
            assert (call(fib, 80), call(closure, 4), call(kind, 1)) == (23416728348467685, 4, "int")
            assert call(lambda: fib.cache_info().currsize) == 81 and fib.cache_info().currsize == 0
            assert call(lambda: decorated) is decorated
            OFFSET = 2
            assert call(decorated, 1) == 6
            def odd(n): return "redefined"
            assert call(even, 9) == "redefined"
    """)


def test_sentinels_aliases_and_cycles_keep_their_identity(run):
    run("""
        MISSING = object()
        def default(x=MISSING): return x is MISSING
        class Node:
            def method(self): return 1
        Node.root = ROOT = Node()
        method = Node.method
        a, b = [], []
        a.append(b); b.append(a)
        same, outer = a, {"a": a}
        def identities():
            return a[0] is b, b[0] is a, same is a, outer["a"] is a, Node.root is ROOT, method is Node.method

        with Cluster() as cluster:
            call = lambda *args: cluster.submit(*args).result()
            assert call(default) and call(default, MISSING) and call(lambda: MISSING) is MISSING
            assert call(lambda: len(b)) == 1
            assert call(identities) == (True,) * 6
            b.append(0)
            assert call(lambda: len(outer["a"][0])) == 2
            assert call(identities) == (True,) * 6
    """)


def test_a_loop_variable_does_not_make_its_list_travel_again(run):
    run("""
        ROWS = [[1], [2], [3]]
        def task(row):
            ROWS.append(row)
            return len(ROWS)
        with Cluster() as cluster:
            for row in ROWS:
                assert cluster.submit(task, row).result() == 3 + row[0]
            assert cluster.submit(lambda: ROWS[2] is row).result()
    """)


def test_a_class_may_be_defined_again_as_in_a_notebook(run):
    run("""
        def describe(thing): return thing.version(), Thing().version()
        with Cluster() as cluster:
            things = []
            for number in 1, 2:
                class Thing:
                    def version(self, number=number): return number
                things.append(Thing())
                assert cluster.submit(describe, things[0]).result() == (1, number)
            assert [*map(type, cluster.map(lambda thing: thing, things))] == [*map(type, things)]
    """)


def test_only_a_global_that_is_used_must_pickle(run):
    output = run("""
        import threading
        LOCK = threading.Lock()
        with Cluster() as cluster:
            assert cluster.submit(lambda: 1).result() == 1
            try:
                cluster.submit(lambda: LOCK)
            except pyqs.Error as error:
                print(error)
    """)
    assert "the global 'LOCK', a lock, which cannot be pickled" in output


PROGRAM = """
import pyqs
class Box:
    value = 21
def task(): return Box(), 2 * Box.value
with pyqs.Cluster(1) as cluster:
    box, value = cluster.submit(task).result()
print(type(box) is Box, value)
"""


@pytest.mark.parametrize("how", [["-c", PROGRAM], ["-m", "program"], ["-"], ["-c", "import program"]])
def test_every_way_to_run_a_program(start, write, how):
    with write("program.py", PROGRAM).open() as stdin:
        assert start("python", *how, stdin=stdin).succeed(30) == "True 42\n"
