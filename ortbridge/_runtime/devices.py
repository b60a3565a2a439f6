"""What has to happen around every call that touches a device."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from ..errors import ProviderError
from .forks import ForkSafeLock, inside_runtime
from .installation import conflict_note, ort
from .target import Device

# All WebGPU sessions share one queue and one cache of buffers.
_webgpu_lock = ForkSafeLock()


def using(device: Device) -> AbstractContextManager[None]:
    if device.kind == "cpu":
        return inside_runtime
    return _using_cuda(device.number) if device.kind == "cuda" else _using_webgpu()


@contextmanager
def _using_webgpu() -> Iterator[None]:
    with inside_runtime, _webgpu_lock:
        yield


@contextmanager
def _using_cuda(number: int) -> Iterator[None]:
    """The runtime makes its device the thread's current one, and leaves it so."""
    library, before = cuda_library(), ctypes.c_int(number)
    with inside_runtime:
        library.cudaGetDevice(ctypes.byref(before))
        if before.value != number and library.cudaSetDevice(number):
            library.cudaGetLastError()  # or the next launch on this thread would report it
            raise ProviderError(f"CUDA cannot use the device cuda:{number}; check its number and the driver")
        try:
            yield
        finally:
            if before.value != number:
                library.cudaSetDevice(before)


class OnDevice:
    """For what holds the runtime's objects: destroying those is a call that touches their device too."""

    device = Device()

    def __del__(self) -> None:
        if self.device.kind != "cpu" and not sys.is_finalizing():
            with suppress(ProviderError), using(self.device):
                vars(self).clear()


@cache
def cuda_library() -> Any:
    """CUDA's runtime library. Unless torch was imported, ONNX Runtime does not find those that pip installed."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    major = (getattr(ort, "cuda_version", None) or "12").partition(".")[0]
    try:
        return ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")
    except OSError as error:
        raise ProviderError(f"CUDAExecutionProvider needs CUDA {major}: {error}.{conflict_note()}") from error


def upload(array: np.ndarray, device: Device) -> Any:
    """An OrtValue with the array's contents. On the CPU it is the array itself, if that is contiguous."""
    array = np.require(array, requirements=["C", "A"])
    try:
        with using(device):
            return ort.OrtValue.ortvalue_from_numpy(array, *device)
    except RuntimeError as error:
        raise ProviderError(f"cannot put {array.nbytes:,} bytes of {array.dtype} on {device}: {error}") from error


def download(value: Any, device: Device) -> Any:
    """An array for an OrtValue; anything else as it is."""
    if not hasattr(value, "numpy"):
        return value
    with using(device):
        return value.numpy()
