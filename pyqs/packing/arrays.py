"""NumPy arrays, pickled so that every one arrives writable and large ones go out of band.

NumPy's own way keeps a read-only array read-only, and copies strided and datetime arrays into the pickle.
"""

import sys
from typing import Any

from pyqs.packing import parcel


def reduce(array: Any) -> Any:
    """Subclasses have their own state, and their own way to pickle it."""
    if type(array) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return NotImplemented
    dtype = array.dtype
    if dtype.hasobject or dtype.kind not in "biufcmMSUV":
        return NotImplemented
    if not array.nbytes:
        return type(array), (array.shape, dtype)
    order = "F" if array.flags.fnc else "C"
    data = parcel.writable(array.ravel(order).view("u1").data)
    is_number = dtype.isbuiltin == 1 and dtype.kind in "biufc"  # a letter is much quicker to pickle
    return type(array), (array.shape, dtype.char if is_number else dtype, data, 0, None, order)
