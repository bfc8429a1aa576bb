"""Pickling and loading within one process."""

import traceback
import xml.dom.minidom

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyqs.packing import parcel
from pyqs.packing.packer import Packer
from pyqs.packing.pickler import ResultPickler
from pyqs.wire.blobs import LARGE, size_of

lengths = st.sampled_from([0, 9, LARGE // 9, LARGE // 2, 3 * LARGE]) | st.integers(LARGE - 40, LARGE + 2)
leaves = st.builds(
    lambda unit, length: unit * length, st.sampled_from([b"x", bytearray(b"y"), "z", "é", [0.5]]), lengths
)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner), max_leaves=5)
packer, result_pickler = Packer(), ResultPickler()


@given(values)
def test_values_of_any_length_come_back_equal(value):
    data, _cargo, _ = packer.pack_call(len, (value, value), {"again": value})
    function, (first, second), keywords = parcel.load(data)
    is_same = function is len and first == value and first is second is keywords["again"]
    assert is_same  # apart, or pytest would print a difference of megabytes
    assert len(data) < 8 * LARGE
    is_same = parcel.load(result_pickler.parcel(value)) == value
    result_pickler.cargo.clear()
    assert is_same


def test_a_long_argument_gives_the_same_blobs_in_any_call():
    words = [str(number % 9000) for number in range(50_000)] * 2
    calls = [(len, (words,), None), (max, (["a", "b"], 10**30, words), None), (dict, (), {"all": {"words": words}})]
    cargoes = [packer.pack_call(*call)[1] for call in calls]
    assert cargoes[0].refs[1:] == cargoes[1].refs[1:] == cargoes[2].refs[1:]
    assert size_of(cargoes[0].blobs[1:]) > 5 * len(words)


def test_a_closure_keeps_its_parts_and_its_file_name():
    def make(factor):
        def scale(x: int, offset=1, *, power=2):
            """Scale."""
            return xml.dom.minidom.Text and (factor * x + offset) ** power

        scale.unit = "m"
        return scale

    for factor in 2, 3:
        copy = parcel.load(packer.pack(make(factor))[0])
        assert (copy(1), copy.unit, copy.__doc__, copy.__annotations__) == (
            (factor + 1) ** 2,
            "m",
            "Scale.",
            {"x": int},
        )
    with pytest.raises(TypeError) as raised:
        copy(None)
    assert traceback.extract_tb(raised.tb)[-1].filename == __file__
