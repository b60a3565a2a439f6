"""Reading the counters of the stand-in CUDA driver (driver.c), which `make test-cuda-host` builds."""

import ctypes
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

_NAMES = (
    *("launches", "invalid_launches", "products", "cudnn_calls", "recurrent_calls"),
    *("uploads", "uploaded_bytes", "downloads", "downloaded_bytes", "allocated_bytes"),
)


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _NAMES]


@cache
def library():
    return ctypes.CDLL("libcuda_stand_in.so")


def totals():
    return Counts.in_dll(library(), "stand_in_counts")


@contextmanager
def counting():
    """Afterwards, what the block added to each counter."""
    before, added = Counts.from_buffer_copy(totals()), SimpleNamespace()
    yield added
    vars(added).update({name: getattr(totals(), name) - getattr(before, name) for name in _NAMES})
    assert added.invalid_launches == 0


def current_device():
    number = ctypes.c_int()
    library().cudaGetDevice(ctypes.byref(number))
    return number.value
