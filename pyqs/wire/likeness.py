"""Recognising a buffer that has been sent before.

A hash of it all would take ten times as long as a copy. Instead a few samples suggest earlier blobs,
and a comparison of every byte decides.
"""

import contextlib
import os
from collections import OrderedDict

from pyqs.wire import blobs, memory
from pyqs.wire.blobs import Blob

_SAMPLES = 256
_MOST_REMEMBERED = 16384
_MOST_ALIKE = 8

_seen: OrderedDict[int, list[str]] = OrderedDict()  # the ids of the blobs with these samples, the latest first
os.register_at_fork(after_in_child=_seen.clear)  # the parent will fill their segments again


def blob_like(data: memoryview) -> Blob:
    """A blob with what `data` holds now: the same as last time, if that is at hand and nothing has changed."""
    step = len(data) // _SAMPLES | 1  # odd, so that it meets every byte of an array's items
    key = hash((len(data), bytes(data[:_SAMPLES]), bytes(data[::step]), bytes(data[-_SAMPLES:])))
    alike = _seen.get(key, [])
    earlier = (blob for blob in map(blobs.recall, alike) if blob and memory.equal(blob.view, data))
    blob = next(earlier, None) or blobs.snapshot(data)
    _seen[key] = [blob.id, *(other for other in alike if other != blob.id)][:_MOST_ALIKE]
    with contextlib.suppress(KeyError):  # another thread has just made room
        _seen.move_to_end(key)
    if len(_seen) > _MOST_REMEMBERED:
        _seen.popitem(last=False)
    return blob
