"""Blobs, segments and the pool of spares, within one process."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyqs.wire import blobs, likeness, pool
from pyqs.wire.segments import Segment
from tests.support import wait_until

MB = 1024 * 1024
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd and /proc")


def snapshot(size=2 * MB):
    data = os.urandom(size)
    return blobs.snapshot(memoryview(data)), data


def churn(size=2 * MB):
    """Fill every spare of that size again."""
    return [snapshot(size) for _ in range(12)]


@given(st.lists(st.tuples(st.integers(0, 99_999), st.integers(0, 2), st.booleans()), max_size=20))
def test_an_id_never_names_two_contents(edits):
    data, contents, held = bytearray(100_000), {}, []
    for place, value, hold in edits:
        data[place] = value
        blob = likeness.blob_like(memoryview(data))
        assert bytes(blob.view) == data == contents.setdefault(blob.id, bytes(data))
        assert likeness.blob_like(memoryview(bytes(data))).id == blob.id
        held += [blob] * hold
    assert all(bytes(blob.view) == contents[blob.id] for blob in held)


@pytest.mark.parametrize("hold", [lambda blob: blob.view[:], blobs.Blob.private], ids=["slice", "private"])
def test_a_view_outlives_its_blob(hold):
    blob, data = snapshot()
    view = hold(blob)
    del blob
    churn()
    assert bytes(view) == data


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_forked_child_keeps_its_view():
    blob, data = snapshot()
    view = blob.private()
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(bytes(view) != data)
    del blob, view
    churn()
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait)
    os.close(go)


def test_a_stale_path_leads_nowhere():
    blob, _ = snapshot(3 * MB)
    blob_id, path = blob.id, blob.path()
    assert Segment.open(path, blob_id)
    del blob
    assert path in [blob.path() for blob, _ in churn(3 * MB)]
    assert not Segment.open(path, blob_id)
    assert not blobs.recall(blob_id)


def test_spares_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(pool, "_SPARE_BYTES", 8 * MB)
    ids = [blob.id for blob, _ in churn()]
    in_use, data = snapshot(5 * MB)
    assert [blob_id for blob_id in ids if blob_id in pool.pool] == ids[-4:]
    monkeypatch.setattr(pool, "_SPARE_SECONDS", 0)
    wait_until(lambda: not any(blob_id in pool.pool for blob_id in ids))
    assert bytes(in_use.view) == data
