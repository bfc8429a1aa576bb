import functools
import threading

import numpy

from pyqs.journal.keys import KeyMaker
from tests.tasks import add, echo


def key(*args, function=echo):
    return KeyMaker(with_code=False).of_call(function, args, None, "context")


def closure(n):
    return lambda: n


def test_calls_that_could_give_different_results_have_different_keys():
    shared = []
    values = [
        *(1, 1.0, True, "1", b"1", 0.0, -0.0, None, (1,), [1], {1}, frozenset({1}), ["list", (1,)], [[1]]),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, [shared, shared], [[], []], bytearray(b"1")),
        *(numpy.zeros(4), numpy.zeros((2, 2)), numpy.zeros(4, int), numpy.ones(4), numpy.zeros(8)[::2] + 2),
        *(closure(1), closure(2), lambda: 1, lambda: 2, add, functools.partial(add, 1), functools.partial(add, 2)),
    ]
    keys = [key(value) for value in values] + [key(1, function=add), key(1, 1), key((1, 1))]
    assert None not in keys and len(set(keys)) == len(keys)


def test_equal_calls_have_equal_keys():
    word = "a word"
    assert key([word, word], {8, 0}, closure(1)) == key([word, " ".join(["a", "word"])], {0, 8}, closure(1))


def test_a_call_that_cannot_be_written_out_has_no_key():
    assert key(threading.Lock()) is None


def test_tasks_that_share_a_key_stay_distinct():
    first, second = KeyMaker(with_code=False), KeyMaker(with_code=False)
    keys = [first.of_name("k"), first.of_name("k")]
    assert keys[0] != keys[1] and keys == [second.of_name("k"), second.of_name("k")]


def test_a_class_attribute_counts_whatever_it_is_called():
    for name in "size", "_size_", "__size__":
        assert key(type("Job", (), {name: 1})) != key(type("Job", (), {name: 2}))


def test_set_subclasses_and_cached_properties_have_keys():
    class Tags(set):
        @functools.cached_property
        def size(self):
            return len(self)

    assert None is not key(Tags([8, 0])) == key(Tags([0, 8])) != key(Tags([0]))
